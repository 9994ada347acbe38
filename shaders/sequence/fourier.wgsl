{# One pass of a Stockham FFT over dense rows of `p.length` complex numbers. It joins transforms of
   length `p.shape_2` into ones that are `radix` times as long. A thread does one butterfly. #}
# from "common/macros.wgsl" import for_each_item, unravel with context
# set radix = butterfly | length

fn times(a: vec2f, b: vec2f) -> vec2f { return vec2f(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
fn value_at(i: u32) -> vec2f { return vec2f(load_x(2u * i), load_x(2u * i + 1u)); }
fn root_at(i: u32) -> vec2f { return vec2f(load_roots(2u * i), load_roots(2u * i + 1u)); }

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
        + x{{ r }} * ({{ real }}f)
      # elif not real
        + x{{ r }}.yx * vec2f({{ -imaginary }}, {{ imaginary }})
      # else
        + times(x{{ r }}, vec2f({{ real }}, {{ imaginary }}))
      # endif
    # endfor
    ;
    let at{{ q }} = 2u * (start + (shape_at1 * {{ radix }}u + {{ q }}u) * p.shape_2);
    store_y(at{{ q }}, y{{ q }}.x);
    store_y(at{{ q }} + 1u, y{{ q }}.y);
  # endfor
# endcall
