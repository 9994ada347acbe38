{# One pass of a Stockham FFT over dense rows of `p.length` complex numbers. It joins transforms of
   length `p.shape_2` into ones that are `radix` times as long. A thread does one butterfly. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# from "common/real.wgsl" import define_real, w with context
# set radix = butterfly | length
{{ define_real() }}
alias Complex = vec2<Real>;

fn times(a: Complex, b: Complex) -> Complex { return Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
fn value_at(i: u32) -> Complex { return Complex(load_x{{ w }}(2u * i), load_x{{ w }}(2u * i + 1u)); }
fn entry_at(i: u32) -> Complex { return Complex(load_roots{{ w }}(2u * i), load_roots{{ w }}(2u * i + 1u)); }

{# See `_root_table` in fourier.py. #}
fn root_at(i: u32) -> Complex {
# if fine_roots
    let coarse = entry_at({{ fine_roots }}u + i / {{ fine_roots }}u);
    return coarse + times(coarse, entry_at(i % {{ fine_roots }}u));
# else
    return entry_at(i);
# endif
}

# call for_each_item()
{{ unravel("i", "shape") }}
    let start = shape_at0 * p.length + shape_at2;
    let first = start + shape_at1 * p.shape_2;
    let x0 = value_at(first);
  # for r in range(1, radix)
    let x{{ r }} = times(value_at(first + {{ r }}u * p.shape_1 * p.shape_2), root_at({{ r }}u * shape_at2 * p.shape_1));
  # endfor
  # for q in range(radix)
    let y{{ q }} = x0
    # for r in range(1, radix)
      # set real, imaginary = butterfly[q * r % radix]
      # if not imaginary
        + x{{ r }} * ({{ real }})
      # elif not real
        + x{{ r }}.yx * Complex({{ -imaginary }}, {{ imaginary }})
      # else
        + times(x{{ r }}, Complex({{ real }}, {{ imaginary }}))
      # endif
    # endfor
    ;
    let at{{ q }} = 2u * (start + (shape_at1 * {{ radix }}u + {{ q }}u) * p.shape_2);
    store_y{{ w }}(at{{ q }}, y{{ q }}.x);
    store_y{{ w }}(at{{ q }} + 1u, y{{ q }}.y);
  # endfor
# endcall
