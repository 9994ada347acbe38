{# Declares a binding, and for each operand in it `load_NAME(i)` and `store_NAME(i, value)`. #}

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

{# The type in which an operand is stored, if it has a binding to itself. #}
{% macro element(x, wide_words) -%}
  {% set size = x.dtype.itemsize %}
  {% if wide_words and size * x.lanes == 16 %}vec2<u64>
  {%- elif wide_words and size == 2 and x.lanes == 4 %}u64
  {%- elif size >= 4 %}{{ x.type if x.lanes == 1 else "vec4<" ~ x.type ~ ">" }}
  {%- elif x.lanes == 4 %}{{ "u32" if size == 1 else "vec2u" }}
  {#- Neighbouring elements share a word, and other threads write those. #}
  {%- else %}{{ "atomic<u32>" if x.written else "u32" }}
  {%- endif %}
{%- endmacro %}

{# Operands that would be stored in different types share a binding of plain words. #}
# macro declare(binding, members, wide_words, native_halves, has_epilogue)
  # set elements = []
  # for x in members
{{ elements.append(element(x, wide_words) | trim) or "" }}
  # endfor
  # set mixed = elements | unique | list | length > 1
  # set atomic = "atomic<u32>" in elements
  # set memory = members[0].name ~ "_memory"
@group(0) @binding({{ binding }})
var<storage, {{ "read" if members[0].read_only else "read_write" }}> {{ memory }}: array<{{
    "atomic<u32>" if atomic else "u32" if mixed else elements[0] }}>;
  # for x in members
    # set own = element(x, wide_words and not mixed) | trim | replace("atomic<u32>", "u32")
{{ raw_access(x, memory, own, mixed, atomic) }}
{{ typed_access(x, memory, own, native_halves, has_epilogue) }}
  # endfor
# endmacro

{# `fetch_raw_NAME(at)` and `put_raw_NAME(at, v)` move one item of the type `own`. #}
# macro raw_access(x, memory, own, mixed, atomic)
  # set words = [x.dtype.itemsize * x.lanes // 4, 1] | max if mixed else 1
  # set bits = "u32" if words == 1 else "vec%du" % words
fn fetch_raw_{{ x.name }}(at: u32) -> {{ own }} {
  # if mixed or atomic
    return bitcast<{{ own }}>({{ bits }}(
    # for word in range(words)
      # set place = "%s[at * %du + %du]" % (memory, words, word)
        {{ "atomicLoad(&" ~ place ~ ")" if atomic else place }},
    # endfor
    ));
  # else
    return {{ memory }}[at];
  # endif
}
  # if x.written and x.dtype.itemsize * x.lanes >= 4
fn put_raw_{{ x.name }}(at: u32, v: {{ own }}) {
    # if mixed
      # for word in range(words)
        # set place = "%s[at * %du + %du]" % (memory, words, word)
        # set value = "bitcast<%s>(v)" % bits ~ ("[%d]" % word if words > 1 else "")
    {{ "atomicStore(&%s, %s)" % (place, value) if atomic else place ~ " = " ~ value }};
      # endfor
    # else
    {{ memory }}[at] = v;
    # endif
}
  # endif
# endmacro

# macro typed_access(x, memory, own, native_halves, has_epilogue)
  # set wide = own == "vec2<u64>"
  # set size = x.dtype.itemsize
  # set value = x.type if x.lanes == 1 else "vec4<" ~ x.type ~ ">"
fn load_{{ x.name }}(i: u32) -> {{ value }} {
    let at = p.{{ x.name }}_base + i;
  # if wide
    let v = fetch_raw_{{ x.name }}(at);
    return bitcast<{{ value }}>(vec4u(u32(v.x), u32(v.x >> 32u), u32(v.y), u32(v.y >> 32u)));
  # elif size >= 4
    return fetch_raw_{{ x.name }}(at);
  # elif x.lanes == 4
    let raw = fetch_raw_{{ x.name }}(at);
    let v = {{ "vec2u(u32(raw), u32(raw >> 32u))" if own == "u64" else "raw" }};
    # if x.dtype.name == "float16" and native_halves
    return vec4f(unpack2x16float(v.x), unpack2x16float(v.y));
    # else
    return {{ value }}(
      # for lane in range(4)
        {{ unpack(x, "v" if size == 1 else "v[%d]" % (lane // 2), "%du" % (lane * size * 8 % 32)) | trim }},
      # endfor
    );
    # endif
  # else
    let word = fetch_raw_{{ x.name }}(at / {{ 4 // size }}u);
    let shift = at % {{ 4 // size }}u * {{ 8 * size }}u;
    return {{ unpack(x, "word", "shift") | trim }};
  # endif
}

  # if x.written
fn store_{{ x.name }}(i: u32, {{ "given" if has_epilogue else "v" }}: {{ value }}) {
    # if has_epilogue
    let v = {{ value }}({% for lane in "xyzw"[:x.lanes] %}finished(given{{ "." ~ lane if x.lanes == 4 }}), {% endfor %});
    # endif
    let at = p.{{ x.name }}_base + i;
    # if wide
    let bits = bitcast<vec4u>(v);
    put_raw_{{ x.name }}(at, vec2<u64>(bits.xz) | (vec2<u64>(bits.yw) << vec2u(32u)));
    # elif size >= 4
    put_raw_{{ x.name }}(at, v);
    # elif x.lanes == 4
    let bits = vec4u({% for lane in "xyzw" %}{{ pack(x, "v." ~ lane) | trim }}, {% endfor %});
      # if size == 1
    put_raw_{{ x.name }}(at, bits.x | (bits.y << 8u) | (bits.z << 16u) | (bits.w << 24u));
      # else
    let words = bits.xz | (bits.yw << vec2u(16u));
    put_raw_{{ x.name }}(at, {{ "u64(words.x) | (u64(words.y) << 32u)" if own == "u64" else "words" }});
      # endif
    # else
    let shift = at % {{ 4 // size }}u * {{ 8 * size }}u;
    atomicAnd(&{{ memory }}[at / {{ 4 // size }}u], ~({{ 256 ** size - 1 }}u << shift));
    atomicOr(&{{ memory }}[at / {{ 4 // size }}u], {{ pack(x, "v") | trim }} << shift);
    # endif
}
  # endif
# endmacro
