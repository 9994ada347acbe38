{# Gaussian elimination with partial pivoting, in place in `a`. A team takes each matrix. #}
# from "common/team.wgsl" import define_total, for_each_row with context

// A candidate is the bits of a magnitude, among which NaN is the largest, and its row.
fn better(a: vec2u, b: vec2u) -> vec2u { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }
{{ define_total("team_best", "vec2u", "better") }}

fn wait_for_team() { {{ "storageBarrier();" if team.size > 1 }} }

# call for_each_row()
    let base = row * p.n * p.n;
    let end = select(0u, p.n, is_real);
    // The exponent is kept apart, since only the whole product need fit a float.
    var fraction = 1.0;
    var exponent = 0;
    for (var k = 0u; k < p.n; k++) {
        var best = vec2u(0u, k);
        for (var r = k + member; r < end; r += {{ team.size }}u) {
            best = better(best, vec2u(bitcast<u32>(load_a(base + r * p.n + k)) & 0x7fffffffu, r));
        }
        best = team_best(best, thread);
        wait_for_team();
        let top = base + k * p.n;
        for (var c = k + member; c < end; c += {{ team.size }}u) {
            let held = load_a(top + c);
            store_a(top + c, load_a(base + best.y * p.n + c));
            store_a(base + best.y * p.n + c, held);
        }
        wait_for_team();
        let pivot = load_a(top + k);
        let width = p.n - 1u - k;
        for (var i = member; i < select(0u, width * width, is_real && best.x != 0u); i += {{ team.size }}u) {
            let left = top + (1u + i / width) * p.n + k;
            let step = 1u + i % width;
            store_a(left + step, load_a(left + step) - load_a(left) / pivot * load_a(top + k + step));
        }
        wait_for_team();
        fraction *= select(-pivot, pivot, best.y == k);
        let bits = bitcast<u32>(fraction);
        let scale = (bits >> 23u) & 0xffu;
        if scale != 0u && scale != 255u {
            fraction = bitcast<f32>((bits & 0x807fffffu) | 0x3f000000u);
            exponent += i32(scale) - 126;
        }
    }
    let half = clamp(exponent >> 1u, -126, 126);
    let powers = bitcast<vec2f>(vec2(half + 127, half + (exponent & 1) + 127) << vec2u(23u));
    if is_real && member == 0u { store_y(row, fraction * powers.x * powers.y); }
# endcall
