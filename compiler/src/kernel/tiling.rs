//! How much work each invocation and workgroup takes, by the class of the device.

use tenure_core::{DeviceClass, Product, Target, Tile};
use tenure_shaders::Team;

pub(super) const FEWEST_COLUMNS: usize = 4;

/// Invocations down and across, and each one's rows and quads, from the largest tile to the smallest.
const WORKGROUP_TILES: [[usize; 4]; 7] =
    [[16, 16, 8, 2], [16, 16, 8, 1], [16, 16, 4, 1], [32, 8, 4, 1], [8, 16, 8, 2], [16, 8, 8, 2], [8, 8, 4, 1]];

/// None where a plain sum per element is faster: for depthwise convolutions, and on a GPU for vectors.
pub(super) fn tile(shape: &Product, target: &Target) -> Option<Tile> {
    let tuned =
        target.tuning.tiles.iter().find(|(tuned, tile)| tuned == shape && tile_variants(shape, target).contains(tile));
    let is_thin = shape.columns < FEWEST_COLUMNS || target.class == DeviceClass::Gpu && shape.rows < 4;
    (!is_thin).then(|| tuned.map_or_else(|| default_tile(shape, target), |tuned| tuned.1))
}

/// The tiles that can compute a product on this target, the default first.
pub fn tile_variants(shape: &Product, target: &Target) -> Vec<Tile> {
    let others = match target.class {
        DeviceClass::Gpu => {
            let in_subgroups = [8, 16].map(|rows| registers(shape, target, rows, 1));
            let in_subgroups =
                in_subgroups.into_iter().filter(|tile| matches!(tile, Tile::Registers { broadcasts: true, .. }));
            WORKGROUP_TILES.map(workgroups).into_iter().chain(in_subgroups).collect()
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
        DeviceClass::Gpu => workgroup_tile(shape),
        DeviceClass::Software => register_tile(shape, target),
    }
}

fn workgroups([threads_down, threads_across, rows, quads]: [usize; 4]) -> Tile {
    Tile::Workgroup { threads_down, threads_across, rows, quads }
}

/// The largest tile that still gives a large GPU a workgroup or two for each of its cores.
fn workgroup_tile(shape: &Product) -> Tile {
    const ENOUGH_WORKGROUPS: usize = 128;
    let is_filled = |tile: &Tile| {
        let is_wasteful = 4 * shape.columns.next_multiple_of(tile.columns()) > 5 * shape.columns.next_multiple_of(32);
        !is_wasteful && tile.workgroups(shape) >= ENOUGH_WORKGROUPS
    };
    let [large @ .., _, _, smallest] = WORKGROUP_TILES.map(workgroups);
    large.into_iter().find(is_filled).unwrap_or(smallest)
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

/// How many windows of a row one invocation takes, so that they share the loads where they overlap.
pub(super) fn neighbours(row_length: usize, window: usize, target: &Target) -> usize {
    let most_terms = match target.class {
        DeviceClass::Gpu => 36,
        DeviceClass::Software => 72,
    };
    (1..=(most_terms / window).min(8)).rfind(|&count| row_length.is_multiple_of(count)).unwrap_or(1)
}
