{# Gaussian elimination with partial pivoting, in place in `a`. A team takes each matrix. #}
# from "common/team.wgsl" import define_total, for_each_row with context
# from "common/real.wgsl" import define_real, w with context
# set U, digits, bias = ("u64", 52, 1023) if w else ("u32", 23, 127)
{{ define_real() }}

fn power_of_two(n: i32) -> Real { return bitcast<Real>({{ U }}(n + {{ bias }}) << {{ digits }}u); }

// A pivot candidate packs the top bits of its magnitude (NaN is largest) with its row.
fn better(a: vec2u, b: vec2u) -> vec2u { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }
{{ define_total("team_best", "vec2u", "better") }}

fn wait_for_team() { {{ "storageBarrier();" if team.size > 1 }} }

# call for_each_row()
    let base = row * p.n * p.n;
    let end = select(0u, p.n, is_real);
    // The exponent is kept apart, since only the whole product need fit a float.
    var fraction = Real(1.0);
    var exponent = 0;
    for (var k = 0u; k < p.n; k++) {
        var best = vec2u(0u, k);
        for (var r = k + member; r < end; r += {{ team.size }}u) {
            let entry = load_a(base + r * p.n + k);
            let bits = {{ "entry.y | min(entry.x, 1u)" if w else "bitcast<u32>(entry)" }};
            best = better(best, vec2u(bits & 0x7fffffffu, r));
        }
        best = team_best(best, thread);
        wait_for_team();
        let top = base + k * p.n;
        for (var c = k + member; c < end; c += {{ team.size }}u) {
            let held = load_a{{ w }}(top + c);
            store_a{{ w }}(top + c, load_a{{ w }}(base + best.y * p.n + c));
            store_a{{ w }}(base + best.y * p.n + c, held);
        }
        wait_for_team();
        let pivot = load_a{{ w }}(top + k);
        let width = p.n - 1u - k;
        for (var i = member; i < select(0u, width * width, is_real && best.x != 0u); i += {{ team.size }}u) {
            let left = top + (1u + i / width) * p.n + k;
            let step = 1u + i % width;
            store_a{{ w }}(left + step, load_a{{ w }}(left + step) - load_a{{ w }}(left) / pivot * load_a{{ w }}(top + k + step));
        }
        wait_for_team();
        fraction *= select(-pivot, pivot, best.y == k);
        let bits = bitcast<{{ U }}>(fraction);
        let scale = u32(bits >> {{ digits }}u) & {{ 2 * bias + 1 }}u;
        if scale != 0u && scale != {{ 2 * bias + 1 }}u {
            fraction = bitcast<Real>(bits ^ ({{ U }}(scale ^ {{ bias - 1 }}u) << {{ digits }}u));
            exponent += i32(scale) - {{ bias - 1 }};
        }
    }
    let half = clamp(exponent >> 1u, -{{ bias - 1 }}, {{ bias - 1 }});
    let powers = vec2(power_of_two(half), power_of_two(half + (exponent & 1)));
    if is_real && member == 0u { store_y{{ w }}(row, fraction * powers.x * powers.y); }
# endcall
