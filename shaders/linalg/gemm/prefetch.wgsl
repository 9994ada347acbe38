{# On llvmpipe a load is a gather, which waits for one cache line after another. But one that is the
   same for all threads is a plain load. Those overlap, and start the CPU's own prefetcher. #}
var<private> prefetched: u32;

// Brings four rows of a panel into the cache, from the vector `at` on.
fn prefetch(at: u32) {
# for line in range(0, 8, 1 if operands.b.dtype.itemsize > 2 else 2)
    prefetched ^= bitcast<u32>(load_b(at + {{ line }}u * p.b_width / 2u).x);
# endfor
}

// Zero, to add to an index. The compiler cannot know that, and so keeps those loads.
fn after_prefetches() -> u32 { return prefetched & (p.groups_x >> 16u); }
