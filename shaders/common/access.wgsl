{# Declares a binding with `load_NAME(i)` and, if it is written, `store_NAME(i, value)`. #}

{# The element of a narrow type that sits in `word` at bit `shift`. #}
# macro unpack(x, word, shift)
  # set width = 8 * x.dtype.itemsize
  # if x.type == "f32"
{{ x.dtype.name }}_value(({{ word }} >> {{ shift }}) & 0xffffu)
  # elif x.type == "i32"
(bitcast<i32>({{ word }} << ({{ 32 - width }}u - {{ shift }})) >> {{ 32 - width }}u)
  # else
{{ x.type }}(({{ word }} >> {{ shift }}) & {{ 2 ** width - 1 }}u)
  # endif
# endmacro

# macro pack(x, value)
  # if x.type == "f32"
{{ x.dtype.name }}_bits({{ value }})
  # else
(u32({{ value }}) & {{ 256 ** x.dtype.itemsize - 1 }}u)
  # endif
# endmacro

# macro declare(x, binding, wide_words)
  # set size = x.dtype.itemsize
  # set value = x.type if x.lanes == 1 else "vec4<" ~ x.type ~ ">"
  # set memory = x.name ~ "_memory"
  # set at = "p." ~ x.name ~ "_base + i"
  # set wide = wide_words and size * x.lanes == 16
  # if wide
    # set element = "vec2<u64>"
  # elif size >= 4
    # set element = value
  # elif x.lanes == 4
    # set element = "u32" if size == 1 else "vec2u"
  # else
    {# Neighbouring elements share a word, and other threads write those. #}
    # set element = "atomic<u32>" if x.written else "u32"
  # endif
@group(0) @binding({{ binding }})
var<storage, {{ "read" if x.constant else "read_write" }}> {{ memory }}: array<{{ element }}>;

fn load_{{ x.name }}(i: u32) -> {{ value }} {
  # if wide
    let v = {{ memory }}[{{ at }}];
    return bitcast<{{ value }}>(vec4u(u32(v.x), u32(v.x >> 32u), u32(v.y), u32(v.y >> 32u)));
  # elif size >= 4
    return {{ memory }}[{{ at }}];
  # elif x.lanes == 4
    let v = {{ memory }}[{{ at }}];
    return {{ value }}(
    # for lane in range(4)
        {{ unpack(x, "v" if size == 1 else "v[%d]" % (lane // 2), "%du" % (lane * size * 8 % 32)) | trim }},
    # endfor
    );
  # else
    let at = {{ at }};
    # set word = "%s[at / %du]" % (memory, 4 // size)
    let word = {{ "atomicLoad(&" ~ word ~ ")" if x.written else word }};
    let shift = at % {{ 4 // size }}u * {{ 8 * size }}u;
    return {{ unpack(x, "word", "shift") | trim }};
  # endif
}

  # if x.written
fn store_{{ x.name }}(i: u32, v: {{ value }}) {
    # if wide
    let bits = bitcast<vec4u>(v);
    {{ memory }}[{{ at }}] = vec2<u64>(bits.xz) | (vec2<u64>(bits.yw) << vec2u(32u));
    # elif size >= 4
    {{ memory }}[{{ at }}] = v;
    # elif x.lanes == 4
    let bits = vec4u({% for lane in "xyzw" %}{{ pack(x, "v." ~ lane) | trim }}, {% endfor %});
      # if size == 1
    {{ memory }}[{{ at }}] = bits.x | (bits.y << 8u) | (bits.z << 16u) | (bits.w << 24u);
      # else
    {{ memory }}[{{ at }}] = bits.xz | (bits.yw << vec2u(16u));
      # endif
    # else
    let at = {{ at }};
    let shift = at % {{ 4 // size }}u * {{ 8 * size }}u;
    atomicAnd(&{{ memory }}[at / {{ 4 // size }}u], ~({{ 256 ** size - 1 }}u << shift));
    atomicOr(&{{ memory }}[at / {{ 4 // size }}u], {{ pack(x, "v") | trim }} << shift);
    # endif
}
  # endif
# endmacro
