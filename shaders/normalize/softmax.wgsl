# from "common/team.wgsl" import define_total, for_each_row with context
# include "normalize/rows.wgsl"
# include "elementwise/math.wgsl"
{{ define_total("team_max", "f32", "max") }}

# call for_each_row()
    let start = row * p.items + member;
    let end = select(0u, (row + 1u) * p.items, is_real);
    var largest = Item(-infinity());
    for (var i = start; i < end; i += {{ team.size }}u) { largest = max(largest, load_x(i)); }
    let peak = team_max(max_of(largest), thread);
    var sums = Item();
    for (var i = start; i < end; i += {{ team.size }}u) {
        // Some drivers' exp makes a number of NaN.
        let shifted = load_x(i) - peak;
        sums += select(exp(shifted), Item(not_a_number()), has_nan(shifted));
    }
    let total = team_sum(sum_of(sums), thread);
  # if logarithm
    let shift = log_of(total);
    for (var i = start; i < end; i += {{ team.size }}u) { store_y(i, load_x(i) - peak - shift); }
  # else
    let scale = 1.0 / total;
    for (var i = start; i < end; i += {{ team.size }}u) { store_y(i, exp(load_x(i) - peak) * scale); }
  # endif
# endcall
