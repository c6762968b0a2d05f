//! How a product is shared out so that it fills a GPU.

use tenure_core::{Product, Tile};

/// A large GPU has about this many cores, and each needs a few hundred invocations to stay busy.
pub(super) const ENOUGH_WORKGROUPS: usize = 128;
const ENOUGH_TILE_INVOCATIONS: usize = 24_576;

/// Invocations down and across, and each one's rows and quads. The earlier load less for each multiply-add.
pub(super) const LARGE_TILES: [[usize; 4]; 7] =
    [[16, 16, 8, 2], [16, 8, 8, 2], [8, 16, 8, 2], [8, 8, 8, 2], [16, 4, 8, 2], [8, 16, 8, 1], [16, 4, 8, 1]];
/// Workgroup memory holds the operands of several of these at once.
pub(super) const SMALL_TILES: [[usize; 4]; 2] = [[8, 8, 4, 1], [4, 8, 4, 1]];

pub(super) fn workgroups([threads_down, threads_across, rows, quads]: [usize; 4]) -> Tile {
    Tile::Workgroup { threads_down, threads_across, rows, quads }
}

#[derive(Clone, Copy)]
pub(super) struct Division {
    pub tile: Tile,
    /// The groups of invocations in a workgroup, which each compute the tile for their own steps of the depth.
    pub teams: usize,
    /// The workgroups that share the depth.
    pub parts: usize,
}

/// The first tile that fills a GPU. Failing that, a large product is cut into long parts. A small one takes a small
/// tile with several teams, which need no second kernel and no memory, and parts only for the workgroups that it lacks.
pub(super) fn division(shape: &Product) -> Division {
    const LARGE_FLOPS: usize = 1_000_000_000;
    /// A smaller product takes less time than a second dispatch.
    const TINY_FLOPS: usize = 8_000_000;
    const LONG_PART: usize = 256;
    let area =
        |rows: usize, columns: usize| shape.rows.next_multiple_of(rows) * shape.columns.next_multiple_of(columns);
    let depth = shape.taps * shape.depth;
    let flops = (2 * shape.batches * area(1, 1)).saturating_mul(depth);
    let filling = LARGE_TILES.map(|sizes| {
        let (tile, enough) =
            (workgroups(sizes), ENOUGH_WORKGROUPS.max(ENOUGH_TILE_INVOCATIONS / (sizes[0] * sizes[1])));
        Division { tile, teams: 1, parts: enough.div_ceil(tile.workgroups(shape)) }
    });
    let frugal = || filling.iter().filter(|it| 4 * area(it.tile.rows(), it.tile.columns()) <= 5 * area(32, 16));
    let in_parts = || frugal().find(|it| flops >= LARGE_FLOPS && it.parts <= depth / LONG_PART);
    frugal().find(|it| it.parts == 1).or_else(in_parts).copied().unwrap_or_else(|| {
        let [small, smaller] = SMALL_TILES.map(workgroups);
        let tile = if flops < TINY_FLOPS || small.workgroups(shape) >= ENOUGH_WORKGROUPS { small } else { smaller };
        let most_parts = depth / if flops < TINY_FLOPS { 4 * LONG_PART } else { LONG_PART / 2 };
        let parts = ENOUGH_WORKGROUPS.div_ceil(tile.workgroups(shape)).min(most_parts).max(1);
        Division { tile, teams: if depth / parts >= LONG_PART / 2 { 4 } else { 1 }, parts }
    })
}
