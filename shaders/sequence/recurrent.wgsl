{# One step in time of an RNN, GRU or LSTM. A team has one hidden unit of one direction and batch
   entry. `state` is [2 turns, 2 parts, `p.rows`]; a step reads one turn and writes the other.
   A GRU that resets before its product needs all the reset gates first, so it takes two phases. #}
# from "common/macros.wgsl" import unravel with context
# from "common/team.wgsl" import define_total, for_each_row with context
# import "elementwise/formula.wgsl" as formulas with context
# set lanes = operands.r.lanes
# set ways = backwards | length
# set functions = (activations | length) // ways
# set own_gates = {"reset": [1], "GRU after reset": [0, 2]}.get(phase, range(gates))
{{ formulas.library() }}
# if "integers" in operands
  # include "sequence/integers.wgsl"
# endif
# for code in activations
{{ formulas.define("activation%d" % loop.index0, code) }}
# endfor
# for n in range(functions)
fn {{ "fgh"[n] }}(way: u32, x: f32) -> f32 {
  # if ways == 2
    if way == 1u { return activation{{ functions + n }}(x); }
  # endif
    return activation{{ n }}(x);
}
# endfor

fn clipped(x: f32) -> f32 { return select(select(x, p.clip, x > p.clip), -p.clip, x < -p.clip); }
fn sum_of_gates(a: vec4f, b: vec4f) -> vec4f { return a + b; }
{{ define_total("team_sum", "vec4f", "sum_of_gates") }}

# if lanes == 4
fn state_at(i: u32) -> vec4f { return vec4f({% for lane in range(4) %}load_state(i + {{ lane }}u), {% endfor %}); }
fn weighted(weights: vec4f, values: vec4f) -> f32 { return dot(weights, values); }
# else
fn state_at(i: u32) -> f32 { return load_state(i); }
fn weighted(weights: f32, values: f32) -> f32 { return weights * values; }
# endif

# call for_each_row()
{{ unravel("row", "shape") }}
    let way = shape_at0;
    let unit = shape_at2;
    let hidden = p.shape_2;
    let old = p.step % 2u * 2u * p.rows + row;
    let next = (p.step + 1u) % 2u * 2u * p.rows + row;
    let items = hidden / {{ lanes }}u;
    var sums = vec4f();
    for (var i = member; i < items; i += {{ team.size }}u) {
        let previous = state_at(old - unit + {{ lanes }}u * i);
  # for gate in own_gates
    # set values = "state_at(old + p.rows - unit + %du * i)" % lanes if gate == 2 and phase == "GRU after reset" else "previous"
        sums[{{ gate }}] += weighted(load_r(((way * {{ gates }}u + {{ gate }}u) * hidden + unit) * items + i), {{ values }});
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
        store_state(next, load_state(old));
        store_state(next + p.rows, load_state(old + p.rows));
        store_y(y_at, 0.0);
        return;
    }

    var given = vec4f();
  # for gate in own_gates
    given[{{ gate }}] = load_projected((((time * p.shape_1 + shape_at1) * {{ ways }}u + way) * {{ gates }}u + {{ gate }}u) * hidden + unit);
    # if "bias" in operands
    given[{{ gate }}] += load_bias((way * {{ 2 * gates }}u + {{ gate }}u) * hidden + unit);
    recurrent[{{ gate }}] += load_bias((way * {{ 2 * gates }}u + {{ gates + gate }}u) * hidden + unit);
    # endif
  # endfor
    let total = given + recurrent;
  # if phase == "reset"
    store_state(old + p.rows, f(way, clipped(total[1])) * load_state(old));
  # else
    # if phase == "RNN"
    let result = f(way, clipped(total[0]));
    # elif phase == "LSTM"
      # if "peepholes" in operands
    let peephole = vec3f({% for n in range(3) %}load_peepholes((way * 3u + {{ n }}u) * hidden + unit), {% endfor %});
      # endif
      # set peeps = "peepholes" in operands
    let old_cell = load_state(old + p.rows);
    let admit = f(way, clipped(total[0]{{ " + peephole[0] * old_cell" if peeps }}));
      # if input_forget
    let keep = 1.0 - admit;
      # else
    let keep = f(way, clipped(total[2]{{ " + peephole[2] * old_cell" if peeps }}));
      # endif
    let cell = keep * old_cell + admit * g(way, clipped(total[3]));
    store_state(next + p.rows, cell);
    let result = f(way, clipped(total[1]{{ " + peephole[1] * cell" if peeps }})) * h(way, cell);
    # else
    let keep = f(way, clipped(total[0]));
    let candidate = {{ "given[2] + f(way, clipped(total[1])) * recurrent[2]" if phase == "GRU" else "total[2]" }};
    let result = (1.0 - keep) * g(way, clipped(candidate)) + keep * load_state(old);
    # endif
    store_state(next, result);
    store_y(y_at, result);
  # endif
# endcall
