# from "common/team.wgsl" import define_total, for_each_row with context
# include "norm/rows.wgsl"
# import "elementwise/formula.wgsl" as formulas with context
{{ formulas.require(["math"] + ["functions"] * logarithm) }}
{{ define_total("team_max", "f32", "max", "subgroupMax") }}

# call for_each_row()
    let start = row * p.items + member;
    let end = select(0u, (row + 1u) * p.items, is_real);
    var largest = Item(-infinity());
    for (var i = start; i < end; i += {{ team.size }}u) { largest = max(largest, load_x(i)); }
    let peak = team_max(max_of(largest), thread);
    var sums = Item(0.0);
    var peaks = Item(0.0);
    for (var i = start; i < end; i += {{ team.size }}u) {
        let shifted = load_x(i) - peak;
        var weight = exp(shifted);
  # if logarithm
        // The largest values are counted apart: beside their 1, small weights would be lost.
        peaks += Item(shifted == Item(0.0));
        weight = select(weight, Item(0.0), shifted == Item(0.0));
  # endif
        // Last, since some drivers' exp(NaN) is not NaN, and some simplify ∞ − ∞ to 0.
        sums += select(weight, Item(not_a_number()), has_nan(shifted));
    }
    let total = team_sum(sum_of(sums), thread);
  # if logarithm
    // `max` and `min` change no value: they keep compilers from reordering the sums.
    let others = max(team_sum(sum_of(peaks), thread) - 1.0, 0.0) + total;
    let shift = select(log1p_of(others), others, is_nan(others));
    for (var i = start; i < end; i += {{ team.size }}u) {
        let shifted = load_x(i) - peak;
        store_y(i, select(min(shifted, Item(0.0)), shifted, has_nan(shifted)) - shift);
    }
  # else
    let scale = 1.0 / total;
    for (var i = start; i < end; i += {{ team.size }}u) { store_y(i, exp(load_x(i) - peak) * scale); }
  # endif
# endcall
