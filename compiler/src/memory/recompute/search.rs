//! Anneals the policies. The search is seeded and bounded in steps, so a build is reproducible.

use super::replay::{Candidate, Policy, Replay, Score};

/// A search replays about this many steps in all.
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
pub(super) fn search(replay: &mut Replay, room: u64, may_recompute_products: bool) -> Vec<Policy> {
    let mut start = vec![Policy::Keep; replay.tensor_count()];
    for candidate in replay.candidates.iter().filter(|candidate| !candidate.is_product) {
        start[candidate.tensor] = if candidate.is_saved { Policy::Nearby } else { Policy::EachUse };
    }
    if !may_recompute_products || replay.run(&start).peak as f64 <= HOPELESS * room as f64 {
        start = anneal(replay, start, room, |candidate| !candidate.is_product);
    }
    if !may_recompute_products || replay.run(&start).peak <= room {
        start
    } else {
        anneal(replay, start, room, |_| true)
    }
}

fn anneal(
    replay: &mut Replay,
    mut policies: Vec<Policy>,
    room: u64,
    may_change: fn(&Candidate) -> bool,
) -> Vec<Policy> {
    let mut families = Vec::<Vec<usize>>::new();
    for candidate in replay.candidates.iter().filter(|candidate| may_change(candidate)) {
        families.resize(families.len().max(candidate.family + 1), Vec::new());
        families[candidate.family].push(candidate.tensor);
    }
    families.retain(|family| !family.is_empty());
    let rounds = (ROUNDS_PER_FAMILY * families.len()).min(EFFORT / replay.step_count().max(1));
    let rank = |score: &Score| (score.peak.max(room), score.extra);

    let (mut random, score) = (fastrand::Rng::with_seed(0), replay.run(&policies));
    let (mut current, mut best) = (energy(replay, &score, room), (rank(&score), policies.clone()));
    for round in 0..rounds {
        let progress = round as f64 / rounds as f64;
        let temperature = TEMPERATURES[0] * libm::pow(TEMPERATURES[1] / TEMPERATURES[0], progress);
        // Neighbours change together too, since dropping one tensor often pays only if the next is kept.
        let (first, mut undo) = (random.usize(..families.len()), Vec::new());
        let near = (first + random.usize(..9)).saturating_sub(4).min(families.len() - 1);
        for family in [first, near].into_iter().take(random.usize(1..=2)).map(|family| &families[family]) {
            let policy = POLICIES[random.usize(..POLICIES.len())];
            let members =
                if random.f64() < 0.3 * progress { &family[random.usize(..family.len())..][..1] } else { family };
            undo.extend(members.iter().map(|&tensor| (tensor, std::mem::replace(&mut policies[tensor], policy))));
        }
        if undo.iter().all(|&(tensor, policy)| policies[tensor] == policy) {
            continue;
        }
        let score = replay.run(&policies);
        if rank(&score) < best.0 {
            best = (rank(&score), policies.clone());
        }
        let tried = energy(replay, &score, room);
        if tried <= current - temperature * libm::log(random.f64()) {
            current = tried;
        } else {
            undo.into_iter().rev().for_each(|(tensor, policy)| policies[tensor] = policy);
        }
    }
    best.1
}

/// The added work and the peak's excess and, so that the search has a slope to follow, that of the other steps.
fn energy(replay: &Replay, score: &Score, room: u64) -> f64 {
    let (room, peak) = (room.max(1), score.peak.max(room).max(1) as f64);
    let eighth_power = |&live: &u64| (0..3).fold(live.max(room) as f64 / peak, |power, _| power * power);
    let mean = replay.live.iter().map(eighth_power).sum::<f64>() / replay.live.len().max(1) as f64;
    score.extra + PRICE_OF_MEMORY * (2.0 * libm::log(peak / room as f64) + libm::log(mean) / 8.0)
}
