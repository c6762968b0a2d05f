//! Puts the layers in the order of the forward pass, each before those within it.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::names::{outwards, stem};
use crate::plan::{Role, Timeline};
use crate::{Bytes, Plan};

/// Where a step or a tensor puts its layer. A kernel comes before the layer that is fused into it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_outside_forward: bool,
    step: usize,
    is_tensor: bool,
}

/// Each layer's name, and the position of its parent. One that has nothing but one other within it is left out.
pub fn tree<'a>(
    plan: &Plan,
    timeline: &Timeline<'_>,
    of_tensor: &[&'a str],
    of_step: &[&'a str],
) -> Vec<(&'a str, Option<usize>)> {
    let own = own_places(plan, timeline, of_tensor.iter().chain(of_step).copied());
    let (mut places, mut children) = (HashMap::<&str, Place>::new(), HashMap::<&str, HashSet<&str>>::new());
    for (&name, &place) in &own {
        for layer in outwards(name) {
            places.entry(layer).and_modify(|first| *first = place.min(*first)).or_insert(place);
        }
        for (inner, outer) in outwards(name).zip(outwards(name).skip(1)) {
            children.entry(outer).or_default().insert(inner);
        }
    }
    let mut names = Vec::from_iter(places.keys().copied().filter(|it| own.contains_key(it) || children[it].len() > 1));
    names.sort_by_cached_key(|name| {
        let mut path = Vec::from_iter(outwards(name).map(|layer| (places[layer], layer)));
        path.reverse();
        path
    });
    let positions = HashMap::<&str, usize>::from_iter(names.iter().copied().zip(0..));
    names.iter().map(|&name| (name, outwards(name).skip(1).find_map(|it| positions.get(it).copied()))).collect()
}

/// A layer stands where its largest result is first computed. Small ones, such as cleared sums, come long before.
/// `owners` has the layer of each tensor, and then that of each step.
fn own_places<'a>(
    plan: &Plan,
    timeline: &Timeline<'_>,
    owners: impl Iterator<Item = &'a str>,
) -> HashMap<&'a str, Place> {
    // A tensor from outside a repeat lives through all of it, so its span says less.
    let mut first_uses = vec![usize::MAX; plan.tensors.len()];
    for (step, event) in timeline.events.iter().enumerate().rev() {
        event.reads.iter().chain(&event.writes).for_each(|id| first_uses[id.0] = step);
    }
    let tensors = plan.tensors.iter().zip(first_uses).map(|(it, step)| {
        let is_result = matches!(it.role, Role::Input | Role::Activation | Role::Saved);
        let step = if it.role == Role::Input { 0 } else { step };
        let is_outside_forward = !(is_result || it.role == Role::Weight) || stem(&it.name) != it.name;
        (if is_result { it.bytes } else { Bytes(0) }, Place { is_outside_forward, step, is_tensor: true })
    });
    let steps = timeline.events.iter().enumerate().map(|(step, it)| {
        let is_outside_forward = it.dispatch.is_none() || stem(&it.name) != it.name;
        (it.writes.first().map_or(Bytes(0), |&id| plan[id].bytes), Place { is_outside_forward, step, is_tensor: false })
    });
    let mut candidates = Vec::from_iter(owners.zip(tensors.chain(steps)));
    candidates.sort_by_key(|&(_, (bytes, place))| (place.is_outside_forward, Reverse(bytes), place));
    // Of those with one name, the last stays.
    candidates.into_iter().rev().map(|(name, (_, place))| (name, place)).collect()
}
