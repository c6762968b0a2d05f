//! How much work each invocation and workgroup takes, by the class of the device.

use tenure_shaders::{Product, Team, Tile};

use crate::{DeviceClass, Target};

pub(super) const FEWEST_COLUMNS: usize = 4;

/// None where a plain sum per element is faster: for depthwise convolutions, and on a GPU for vectors.
pub(super) fn tile(shape: &Product, target: &Target) -> Option<Tile> {
    match target.class {
        _ if shape.columns < FEWEST_COLUMNS => None,
        DeviceClass::Gpu if shape.rows < 4 => None,
        DeviceClass::Gpu => Some(workgroup_tile(shape)),
        DeviceClass::Software => Some(register_tile(shape, target)),
    }
}

/// The largest tile that still gives a large GPU a workgroup or two for each of its cores.
fn workgroup_tile(shape: &Product) -> Tile {
    const ENOUGH_WORKGROUPS: usize = 128;
    let tile =
        |(threads_down, threads_across, rows, quads)| Tile::Workgroup { threads_down, threads_across, rows, quads };
    let is_filled = |tile: &Tile| {
        let is_wasteful = 4 * shape.columns.next_multiple_of(tile.columns()) > 5 * shape.columns.next_multiple_of(32);
        !is_wasteful && tile.workgroups(shape) >= ENOUGH_WORKGROUPS
    };
    let large = [(16, 16, 8, 2), (16, 16, 8, 1), (16, 16, 4, 1), (32, 8, 4, 1)];
    large.into_iter().map(tile).find(is_filled).unwrap_or(tile((8, 8, 4, 1)))
}

/// The tile of least estimated cost. On a CPU a load costs as much as dozens of multiply-adds, so tiles are as large
/// as the edges of the matrix allow.
fn register_tile(shape: &Product, target: &Target) -> Tile {
    const LOAD: usize = 16;
    const BROADCAST: usize = 2;
    let subgroup = target.subgroup_size.map(|size| size as usize).filter(|size| [4, 8, 16].contains(size));
    let (lanes, broadcasts) = (subgroup.unwrap_or(8), subgroup.is_some());
    let cost = |&(rows, quads): &(usize, usize)| {
        let left = if broadcasts { rows.div_ceil(lanes) * LOAD + rows * BROADCAST } else { rows * LOAD / 2 };
        let tile = Tile::Registers { lanes, rows, quads, broadcasts };
        tile.workgroups(shape) * (left + 4 * quads * (LOAD + rows))
    };
    let sizes = (1..=32).flat_map(|rows| (1..=2).map(move |quads| (rows, quads)));
    let (rows, quads) = sizes.min_by_key(cost).unwrap_or((1, 1));
    Tile::Registers { lanes, rows, quads, broadcasts }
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
