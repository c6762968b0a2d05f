//! Memory against time: what each budget would cost, from the smallest that fits to the plain plan.

use std::time::Duration;

use crate::{Bytes, Plan};

/// A budget that every plan meets.
const AMPLE: Bytes = Bytes::pib(1);
/// The search ends at any of these counts of points and of budgets tried.
const ENOUGH: [(usize, usize); 3] = [(8, 0), (5, 12), (0, 32)];
/// A gap whose ends take the same time counts as if they were this far apart, in the logarithm of their ratio.
const LEAST_SLOPE: f64 = 0.25;

/// The figures of the plan that a budget gives, as [`Plan`]'s methods of the same names have them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CurvePoint {
    pub budget: Bytes,
    pub total_bytes: Bytes,
    pub estimated_time: Duration,
    pub flops: u64,
    pub recomputed_flops: u64,
    pub streamed_bytes: Bytes,
    pub transferred_bytes: Bytes,
    pub host_bytes: Bytes,
    pub measures: Vec<String>,
}

impl CurvePoint {
    fn new(budget: Bytes, plan: &Plan) -> Self {
        Self {
            budget,
            total_bytes: plan.total_bytes(),
            estimated_time: plan.estimated_time(),
            flops: plan.flops(),
            recomputed_flops: plan.recomputed_flops,
            streamed_bytes: plan.streamed_bytes(),
            transferred_bytes: plan.transferred_bytes(),
            host_bytes: plan.host_bytes(),
            measures: plan.measures.iter().map(ToString::to_string).collect(),
        }
    }
}

/// Points that each take more memory and less time than the one before. `plan_within` gives the plan for a budget or,
/// where none fits, the smallest that was found.
pub fn curve<E>(mut plan_within: impl FnMut(Bytes) -> Result<Plan, E>) -> Result<Vec<CurvePoint>, E> {
    let mut point = |budget| plan_within(budget).map(|plan| CurvePoint::new(budget, &plan));
    // A plan depends on its budget and not only on its size, so both ends are planned again for budgets of their own.
    let (least, plain) = (point(Bytes(1))?.total_bytes, point(AMPLE)?.total_bytes);
    let mut last = point(rounded_up(plain, 3))?;
    // A language model takes its prompt in smaller chunks where a budget is only just enough.
    while last.total_bytes != plain && last.budget < plain * 4u64 {
        last = point(last.budget * 2u64)?;
    }
    let mut tried = vec![point(least.min(plain))?, last];
    loop {
        let front = unbeaten(&tried);
        let has_enough = ENOUGH.iter().any(|&(points, tries)| front.len() >= points && tried.len() >= tries);
        match largest_gap(&tried).filter(|_| !has_enough) {
            Some((position, budget)) => tried.insert(position, point(budget)?),
            None => return Ok(front),
        }
    }
}

/// The last that was tried is the plain plan, and ends the curve. A plan that is no slower has no cost to show.
fn unbeaten(tried: &[CurvePoint]) -> Vec<CurvePoint> {
    let (plain, others) = tried.split_last().expect("both ends are tried");
    let is_trade = |it: &&CurvePoint| {
        it.total_bytes <= it.budget && it.total_bytes < plain.total_bytes && it.estimated_time > plain.estimated_time
    };
    let mut points = Vec::from_iter(others.iter().filter(is_trade).chain([plain]).cloned());
    points.sort_by_key(|it| (it.total_bytes, it.estimated_time));
    points.dedup_by(|larger, kept| larger.estimated_time >= kept.estimated_time);
    points
}

/// The budget that would tell the most, and its position among those tried, which are in order.
fn largest_gap(tried: &[CurvePoint]) -> Option<(usize, Bytes)> {
    let gap = |position: usize| {
        let (below, above) = (&tried[position - 1], &tried[position]);
        // The budgets from a plan's total up to its own are unlikely to give another.
        let (low, high) = (below.budget, above.total_bytes.min(above.budget));
        let middle = Bytes((low.0 as f64 * high.0 as f64).sqrt() as u64);
        let budget = (2..=4).map(|digits| rounded_up(middle, digits)).find(|&it| low < it && it < high)?;
        let slope = below.estimated_time.div_duration_f64(above.estimated_time).ln().max(0.0);
        Some(((high.0 as f64 / low.0 as f64).ln() * (slope + LEAST_SLOPE), position, budget))
    };
    (1..tried.len()).filter_map(gap).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, position, budget)| (position, budget))
}

const UNITS: [(&str, u64); 4] = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];

/// To so many digits, in the largest unit of which it then has a whole number.
fn rounded_up(bytes: Bytes, digits: u32) -> Bytes {
    let least = 10u64.pow(digits - 1);
    let Some((_, unit)) = UNITS.into_iter().find(|(_, unit)| bytes.0 / unit >= least) else { return bytes };
    Bytes(bytes.0.next_multiple_of(unit * 10u64.pow((bytes.0 / unit / least).ilog10())))
}

/// As a budget is written, to the byte.
pub(crate) fn spelled(budget: Bytes) -> String {
    let (name, unit) = UNITS.into_iter().find(|(_, unit)| budget.0.is_multiple_of(*unit)).unwrap_or(("B", 1));
    format!("{}{name}", budget.0 / unit)
}
