{# One step in time of an RNN, GRU or LSTM. A team has one hidden unit of one direction and batch
   entry. `state` is [2 copies, 2 parts, `p.rows`]; a step reads one copy and writes the other.
   A GRU that resets before its product needs all the reset gates first, so it takes two phases. #}
# from "common/macros.wgsl" import unravel with context
# from "common/team.wgsl" import define_total, for_each_row with context
# import "elementwise/formula.wgsl" as formulas with context
# from "common/real.wgsl" import define_real, w with context
# set lanes = operands.r.lanes
# set ways = backwards | length
# set functions = (activations | length) // ways
# set own_gates = {"reset": [1], "GRU after reset": [0, 2]}.get(phase, range(gates))
{{ formulas.library() }}
{{ define_real() }}
# if "integers" in operands
  # include "attention/integers.wgsl"
# endif
# for code in activations
{{ formulas.define("activation%d" % loop.index0, code) }}
# endfor
# set activation = "as_f64(activation%d(as_words(x)))" if w else "activation%d(x)"
# for n in range(functions)
fn {{ "fgh"[n] }}(way: u32, x: Real) -> Real {
  # if ways == 2
    if way == 1u { return {{ activation % (functions + n) }}; }
  # endif
    return {{ activation % n }};
}
# endfor

fn clipped(x: Real) -> Real {
    let clip = Real(p.clip);
    return select(select(x, clip, x > clip), -clip, x < -clip);
}

fn sum_of_gates(a: vec4<Real>, b: vec4<Real>) -> vec4<Real> { return a + b; }
{{ define_total("team_sum", "vec4<Real>", "sum_of_gates") }}

# if lanes == 4
fn state_at(i: u32) -> vec4<Real> { return vec4<Real>({% for lane in range(4) %}load_state{{ w }}(i + {{ lane }}u), {% endfor %}); }
fn weighted(weights: vec4<Real>, values: vec4<Real>) -> Real { return dot(weights, values); }
# else
fn state_at(i: u32) -> Real { return load_state{{ w }}(i); }
fn weighted(weights: Real, values: Real) -> Real { return weights * values; }
# endif

# call for_each_row()
{{ unravel("row", "shape") }}
    let way = shape_at0;
    let unit = shape_at2;
    let hidden = p.shape_2;
    let old = p.step % 2u * 2u * p.rows + row;
    let next = (p.step + 1u) % 2u * 2u * p.rows + row;
    let items = hidden / {{ lanes }}u;
    var sums = vec4<Real>();
    for (var i = member; i < items; i += {{ team.size }}u) {
        let previous = state_at(old - unit + {{ lanes }}u * i);
  # for gate in own_gates
    # set values = "state_at(old + p.rows - unit + %du * i)" % lanes if gate == 2 and phase == "GRU after reset" else "previous"
        sums[{{ gate }}] += weighted(load_r{{ w }}(((way * {{ gates }}u + {{ gate }}u) * hidden + unit) * items + i), {{ values }});
  # endfor
    }
    var recurrent = team_sum(sums, thread);
    if !is_real || member != 0u { return; }

  # if "integers" in operands
    var length = bitcast<u32>(integer_at(shape_at1));
    if length > p.steps {
        report_fault();
        length = 0u;
    }
  # else
    let length = p.steps;
  # endif
    let is_backwards = {{ "way == 1u" if ways == 2 else backwards[0] | lower }};
    let time = select(p.step, length - 1u - p.step, is_backwards && p.step < length);
    let y_at = time * p.y_strides_0 + way * p.y_strides_1 + shape_at1 * p.y_strides_2 + unit;
    if p.step >= length {
        store_state{{ w }}(next, load_state{{ w }}(old));
        store_state{{ w }}(next + p.rows, load_state{{ w }}(old + p.rows));
        store_y{{ w }}(y_at, 0.0);
        return;
    }

    var given = vec4<Real>();
  # for gate in own_gates
    given[{{ gate }}] = load_projected{{ w }}((((time * p.shape_1 + shape_at1) * {{ ways }}u + way) * {{ gates }}u + {{ gate }}u) * hidden + unit);
    # if "bias" in operands
    given[{{ gate }}] += load_bias{{ w }}((way * {{ 2 * gates }}u + {{ gate }}u) * hidden + unit);
    recurrent[{{ gate }}] += load_bias{{ w }}((way * {{ 2 * gates }}u + {{ gates + gate }}u) * hidden + unit);
    # endif
  # endfor
    let total = given + recurrent;
  # if phase == "reset"
    store_state{{ w }}(old + p.rows, f(way, clipped(total[1])) * load_state{{ w }}(old));
  # else
    # if phase == "RNN"
    let result = f(way, clipped(total[0]));
    # elif phase == "LSTM"
      # if "peepholes" in operands
    let peephole = vec3<Real>({% for n in range(3) %}load_peepholes{{ w }}((way * 3u + {{ n }}u) * hidden + unit), {% endfor %});
      # endif
      # set peeps = "peepholes" in operands
    let old_cell = load_state{{ w }}(old + p.rows);
    let admit = f(way, clipped(total[0]{{ " + peephole[0] * old_cell" if peeps }}));
      # if input_forget
    let keep = 1.0 - admit;
      # else
    let keep = f(way, clipped(total[2]{{ " + peephole[2] * old_cell" if peeps }}));
      # endif
    let cell = keep * old_cell + admit * g(way, clipped(total[3]));
    store_state{{ w }}(next + p.rows, cell);
    let result = f(way, clipped(total[1]{{ " + peephole[1] * cell" if peeps }})) * h(way, cell);
    # else
    let keep = f(way, clipped(total[0]));
    let candidate = {{ "given[2] + f(way, clipped(total[1])) * recurrent[2]" if phase == "GRU" else "total[2]" }};
    let result = (1.0 - keep) * g(way, clipped(candidate)) + keep * load_state{{ w }}(old);
    # endif
    store_state{{ w }}(next, result);
    store_y{{ w }}(y_at, result);
  # endif
# endcall
