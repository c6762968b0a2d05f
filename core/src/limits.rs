//! What a model may ask for. Each limit is far above what real ones do, and is checked before the work that it bounds.
//! `docs/limits.md` states them.

/// The elements of an array, of an axis, and of a tensor that a kernel indexes, which keeps indices within 32 bits.
pub const MAX_ELEMENTS: usize = (1 << 31) - 1;
/// The elements of a computed tensor, which the compiler cuts up before any kernel sees it.
pub const MAX_COMPUTED_ELEMENTS: u64 = 1 << 44;
/// The axes of a tensor in a file.
pub const MAX_RANK: usize = 32;
/// The dimensions that vary within one plan.
pub const MAX_DIMS: usize = 8;
/// The plans for one range of sizes: a model gets one for each way in which it branches on them.
pub const MAX_BRANCHES: usize = 64;
/// The nodes of a model, and the primitives of its graph, with functions and loops written out.
pub const MAX_NODES: usize = 1_000_000;
/// Branches, loops and functions within each other. Protobuf's decoder stops a little deeper.
pub const MAX_NESTING: usize = 30;
/// Repeats within each other. The checker's time doubles with each.
pub const MAX_REPEATS: usize = 8;
/// How often one operator is written out: the steps of a loop, the parts of a split, the taps of a filter.
pub const MAX_STEPS: usize = 4096;
/// The elements of all the tables that a model's operators build.
pub const MAX_TABLES: usize = 1 << 27;
/// The work of computing one value while tracing, in elements.
pub const MAX_EVALUATED: u64 = 1 << 26;
/// The work of folding a graph's constants, in elements, besides [`MAX_FOLDS_PER_WEIGHT`] for each element of its weights.
pub const MAX_FOLDED: u64 = 1 << 30;
pub const MAX_FOLDS_PER_WEIGHT: u64 = 32;
