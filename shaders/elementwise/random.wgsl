// Threefry-2x32 with 20 rounds, from Salmon and others, "Parallel random numbers: as easy as
// 1, 2, 3". Each key and counter gives 64 bits of its own, so threads share no state.
fn random_bits(key: vec2u, counter: vec2u) -> vec2u {
    let keys = vec3u(key, key.x ^ key.y ^ 0x1bd11bdau);
    var x = counter + key;
# for group in range(1, 6)
  # for turn in ((17, 29, 16, 24), (13, 15, 26, 6))[group % 2]
    x.x += x.y;
    x.y = ((x.y << {{ turn }}u) | (x.y >> {{ 32 - turn }}u)) ^ x.x;
  # endfor
    x += vec2u(keys[{{ group % 3 }}], keys[{{ (group + 1) % 3 }}] + {{ group }}u);
# endfor
    return x;
}
