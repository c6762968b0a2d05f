//! Anneals the policies. The search is seeded and bounded in steps, so a build is reproducible.

use std::collections::BTreeMap;

use super::simulation::{Candidate, Policy, Score, Simulation};

/// A search simulates about this many steps in all.
const EFFORT: usize = 24_000_000;
const ROUNDS_PER_FAMILY: usize = 100;
/// How much more work a plan may do for each share of memory that it is over, before that is the worse of the two.
const PRICE_OF_MEMORY: f64 = 1.5;
/// The added work, as a share of all, that the search at first and at last readily accepts.
const TEMPERATURES: [f64; 2] = [0.01, 0.0002];
/// If dropping every elementwise result leaves the peak this far above the room, products must go too.
const HOPELESS: f64 = 1.25;

const POLICIES: [Policy; 4] = [Policy::Keep, Policy::Once, Policy::Nearby, Policy::EachUse];

/// A policy for each tensor. Products are recomputed only if they may be, and nothing else will do.
pub(super) fn search(simulation: &mut Simulation, room: u64, may_recompute_products: bool) -> Vec<Policy> {
    let mut start = vec![Policy::Keep; simulation.tensor_count()];
    for candidate in simulation.candidates.iter().filter(|candidate| !candidate.is_product) {
        start[candidate.tensor] = if candidate.is_saved { Policy::Nearby } else { Policy::EachUse };
    }
    if !may_recompute_products || simulation.run(&start).peak as f64 <= HOPELESS * room as f64 {
        start = anneal(simulation, start, room, |candidate| !candidate.is_product);
    }
    if !may_recompute_products || simulation.run(&start).peak <= room {
        return start;
    }
    let found = anneal(simulation, start.clone(), room, |_| true);
    let peak = simulation.run(&found).peak;
    if peak <= room || peak as f64 > HOPELESS * room as f64 {
        return found;
    }
    // Near the room the pull towards it is weak. So a near miss is tried again, from below.
    let lowest = anneal(simulation, start, 0, |_| true);
    if simulation.run(&lowest).peak < peak { anneal(simulation, lowest, room, |_| true) } else { found }
}

fn anneal(
    simulation: &mut Simulation,
    mut policies: Vec<Policy>,
    room: u64,
    may_change: fn(&Candidate) -> bool,
) -> Vec<Policy> {
    let families = families(&simulation.candidates, may_change);
    let rounds = (ROUNDS_PER_FAMILY * families.len()).min(EFFORT / simulation.step_count().max(1));
    let rank = |score: &Score| (score.peak.max(room), score.extra);

    let (mut random, score) = (fastrand::Rng::with_seed(0), simulation.run(&policies));
    let (mut current, mut best) = (energy(simulation, &score, room), (rank(&score), policies.clone()));
    for round in 0..rounds {
        let progress = round as f64 / rounds as f64;
        let temperature = TEMPERATURES[0] * libm::pow(TEMPERATURES[1] / TEMPERATURES[0], progress);
        let undo = change_some(&mut policies, &families, progress, &mut random);
        if undo.iter().all(|&(tensor, policy)| policies[tensor] == policy) {
            continue;
        }
        let score = simulation.run(&policies);
        if rank(&score) < best.0 {
            best = (rank(&score), policies.clone());
        }
        let tried = energy(simulation, &score, room);
        if tried <= current - temperature * libm::log(random.f64()) {
            current = tried;
        } else {
            undo.into_iter().rev().for_each(|(tensor, policy)| policies[tensor] = policy);
        }
    }
    best.1
}

/// The tensors that may change, with the pieces of one together.
fn families(candidates: &[Candidate], may_change: fn(&Candidate) -> bool) -> Vec<Vec<usize>> {
    let mut families = BTreeMap::<usize, Vec<usize>>::new();
    for candidate in candidates.iter().filter(|candidate| may_change(candidate)) {
        families.entry(candidate.family).or_default().push(candidate.tensor);
    }
    families.into_values().collect()
}

/// Gives a family a random policy, and at times a neighbour another, since dropping one tensor often pays only if the next
/// is kept. Late in the search, single pieces change too. Gives the policies that were replaced.
fn change_some(
    policies: &mut [Policy],
    families: &[Vec<usize>],
    progress: f64,
    random: &mut fastrand::Rng,
) -> Vec<(usize, Policy)> {
    let first = random.usize(..families.len());
    let near = (first + random.usize(..9)).saturating_sub(4).min(families.len() - 1);
    let mut replaced = Vec::new();
    for family in [first, near].into_iter().take(random.usize(1..=2)).map(|family| &families[family]) {
        let policy = POLICIES[random.usize(..POLICIES.len())];
        let members = if random.f64() < 0.3 * progress { &family[random.usize(..family.len())..][..1] } else { family };
        replaced.extend(members.iter().map(|&tensor| (tensor, std::mem::replace(&mut policies[tensor], policy))));
    }
    replaced
}

/// The added work and the peak's excess and, so that the search has a slope to follow, that of the other steps.
fn energy(simulation: &Simulation, score: &Score, room: u64) -> f64 {
    let (room, peak) = (room.max(1), score.peak.max(room).max(1) as f64);
    let eighth_power = |&live: &u64| (0..3).fold(live.max(room) as f64 / peak, |power, _| power * power);
    let mean = simulation.live.iter().map(eighth_power).sum::<f64>() / simulation.live.len().max(1) as f64;
    score.extra + PRICE_OF_MEMORY * (2.0 * libm::log(peak / room as f64) + libm::log(mean) / 8.0)
}
