//! How much work each invocation and workgroup takes, by the class of the device.

use tenure_core::shape::gcd;
use tenure_core::{DeviceClass, Product, Target, Tile};
use tenure_shaders::{Attending, Team};

use super::division::{ENOUGH_WORKGROUPS, LARGE_TILES, SMALL_TILES, division, workgroups};

pub(super) const FEWEST_COLUMNS: usize = 4;

/// What a tile is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tiling {
    /// The whole depth at once.
    Whole,
    /// The same with [column sums](super::column_sums), whose blocks tuning must not change.
    WithSums,
    /// Each of the [`depth_parts`].
    InParts,
}

/// None where a plain sum per element is faster: for depthwise convolutions, and on a GPU for vectors.
pub(super) fn tile(shape: &Product, target: &Target, tiling: Tiling) -> Option<Tile> {
    let mut tuned = target.tuning.tiles.iter().filter(|_| tiling != Tiling::WithSums);
    let tuned = tuned.find(|(tuned, tile)| tuned == shape && tile_variants(shape, target).contains(tile));
    let lacks_parts = tiling != Tiling::InParts && depth_parts(shape, target) > 1;
    let default = || if lacks_parts { workgroups(SMALL_TILES[0]) } else { default_tile(shape, target) };
    (!is_thin(shape, target)).then(|| tuned.map_or_else(default, |tuned| tuned.1))
}

/// Into how many parts the depth is cut, so that the product fills a GPU. Tuning keeps them, and so the order of the sum.
pub(crate) fn depth_parts(shape: &Product, target: &Target) -> usize {
    /// A workgroup of a thin product takes this many results, and at least this much of the depth.
    const THIN_SHARE: [usize; 2] = [32, 2048];
    let results = shape.batches * shape.rows * shape.columns.next_multiple_of(4);
    let wanted = match target.class {
        DeviceClass::Gpu if !is_thin(shape, target) => division(shape).parts,
        DeviceClass::Gpu if shape.columns.is_multiple_of(4) => {
            ENOUGH_WORKGROUPS.div_ceil(results.div_ceil(THIN_SHARE[0])).min(shape.taps * shape.depth / THIN_SHARE[1])
        }
        _ => 1,
    };
    wanted.min(target.largest_tensor().0 as usize / 4 / results).max(1)
}

pub(super) fn is_thin(shape: &Product, target: &Target) -> bool {
    shape.columns < FEWEST_COLUMNS || target.class == DeviceClass::Gpu && shape.rows < 4
}

/// The tiles that can compute a product on this target, the default first.
pub fn tile_variants(shape: &Product, target: &Target) -> Vec<Tile> {
    let others = match target.class {
        DeviceClass::Gpu if teams(shape, target) > 1 => SMALL_TILES.map(workgroups).into(),
        DeviceClass::Gpu => {
            let is_possible = |tile: &Tile| {
                matches!(tile, Tile::Registers { broadcasts: true, .. }) && depth_parts(shape, target) == 1
            };
            let in_subgroups = [8, 16].map(|rows| registers(shape, target, rows, 1)).into_iter().filter(is_possible);
            LARGE_TILES.into_iter().chain(SMALL_TILES).map(workgroups).chain(in_subgroups).collect()
        }
        DeviceClass::Software => {
            let sizes = [(48, 2), (32, 2), (24, 2), (48, 1), (32, 1)];
            Vec::from(sizes.map(|(rows, quads)| registers(shape, target, rows, quads)))
        }
    };
    let mut tiles = vec![default_tile(shape, target)];
    for tile in others {
        tiles.extend((!tiles.contains(&tile)).then_some(tile));
    }
    tiles
}

fn default_tile(shape: &Product, target: &Target) -> Tile {
    match target.class {
        DeviceClass::Gpu => division(shape).tile,
        DeviceClass::Software => register_tile(shape, target),
    }
}

/// How many share the depth within one workgroup. Tuning keeps them too.
pub(super) fn teams(shape: &Product, target: &Target) -> usize {
    if target.class == DeviceClass::Gpu { division(shape).teams } else { 1 }
}

/// The rows that each invocation of attention takes: the most that leave enough workgroups.
pub(super) fn attending_rows(batches: usize, rows: usize) -> usize {
    let is_enough = |&own: &usize| batches * rows.div_ceil(Attending::THREADS_DOWN * own) >= 2 * ENOUGH_WORKGROUPS;
    [8, 4].into_iter().filter(|own| 2 * own < rows).find(is_enough).unwrap_or(2)
}

/// A tile of up to `rows` rows that divides the product's evenly.
fn registers(shape: &Product, target: &Target, rows: usize, quads: usize) -> Tile {
    let sizes: &[usize] = if target.class == DeviceClass::Gpu { &[4, 8, 16, 32, 64] } else { &[4, 8, 16] };
    let subgroup = target.subgroup_size.map(|size| size as usize).filter(|size| sizes.contains(size));
    Tile::Registers {
        lanes: subgroup.unwrap_or(8),
        rows: shape.rows.div_ceil(shape.rows.div_ceil(rows).max(1)).max(1),
        quads,
        broadcasts: subgroup.is_some(),
    }
}

/// The tile of least estimated cost. On a CPU a load costs as much as dozens of multiply-adds, so tiles are large.
fn register_tile(shape: &Product, target: &Target) -> Tile {
    const LOAD: usize = 16;
    const BROADCAST: usize = 2;
    let cost = |tile: &Tile| {
        let Tile::Registers { lanes, rows, quads, broadcasts, .. } = *tile else { return usize::MAX };
        let left = if broadcasts { rows.div_ceil(lanes) * LOAD + rows * BROADCAST } else { rows * LOAD / 2 };
        tile.workgroups(shape) * (left + 4 * quads * (LOAD + rows))
    };
    // With wide loads the fastest loop is one whose code fits a core's instruction cache. With a depth below four, as a
    // stem has, the largest tiles run at half the speed.
    let most_rows = if target.has_wide_loads || shape.depth < 4 { 24 } else { 32 };
    let most_quads = if target.has_wide_loads { 1 } else { 2 };
    let tiles = (1..=most_rows).flat_map(|rows| (1..=most_quads).map(move |quads| (rows, quads)));
    let tiles = tiles.map(|(rows, quads)| registers(shape, target, rows, quads));
    tiles.min_by_key(cost).expect("there are tiles")
}

/// How many invocations share each sum. Barriers are dear on a CPU, so there each has its own.
pub(super) fn team(items: usize, steps: usize, is_along_memory: bool, target: &Target) -> Team {
    const ENOUGH_INVOCATIONS: usize = 1 << 16;
    let for_occupancy = (ENOUGH_INVOCATIONS / items).max(1);
    let wanted = match target.class {
        DeviceClass::Software => 1,
        // Neighbouring invocations must read neighbouring memory, whichever way the sum runs.
        DeviceClass::Gpu if is_along_memory => for_occupancy.clamp(32, 256),
        DeviceClass::Gpu => for_occupancy.min(256 / items.next_power_of_two().min(8)),
    };
    Team { size: 1 << wanted.min(steps.div_ceil(2)).ilog2(), is_adjacent: is_along_memory }
}

/// How many neighbours of a row of weights an invocation takes at a time. A CPU pays for each load, and so takes all
/// codes that share a scale. As many floats would read further ahead than it can while it computes.
pub(super) fn weights_per_step(depth: usize, are_codes: bool, target: &Target) -> usize {
    gcd(depth as i64, if are_codes && target.class == DeviceClass::Software { 32 } else { 8 }) as usize
}

/// How many windows of a row one invocation takes, so that they share the loads where they overlap.
pub(super) fn neighbours(row_length: usize, window: usize, target: &Target) -> usize {
    let most_terms = match target.class {
        DeviceClass::Gpu => 36,
        DeviceClass::Software => 72,
    };
    (1..=(most_terms / window).min(8)).rfind(|&count| row_length.is_multiple_of(count)).unwrap_or(1)
}
