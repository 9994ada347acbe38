{# Counts how many rounds of a long loop the driver lets a thread run. #}
@group(0) @binding(0) var<storage, read_write> rounds: u32;
@compute @workgroup_size(1) fn main() {
    // A full-period generator, which no compiler replaces with a formula.
    var state = rounds;
    var count = 0u;
    for (; count < {{ rounds }}u; count++) {
        state = state * 1664525u + 1013904223u;
        if state == 0u { break; }
    }
    rounds = count;
}
