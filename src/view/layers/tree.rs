//! Puts the layers in the order of the forward pass, each before those within it.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::names::{outwards, stem};
use crate::plan::{Role, TensorId, Timeline};
use crate::{Bytes, Plan};

/// Where a layer stands among the others.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_outside_forward: bool,
    step: usize,
    /// Whether the step's kernel is another layer's.
    is_fused: bool,
}

impl Place {
    const LAST: Self = Self { is_outside_forward: true, step: usize::MAX, is_fused: true };
}

/// Each layer's name, and the position of its parent. One that has nothing but one other within it is left out.
pub fn tree<'a>(
    plan: &Plan,
    timeline: &Timeline<'_>,
    of_tensor: &[&'a str],
    of_step: &[&'a str],
) -> Vec<(&'a str, Option<usize>)> {
    let own = own_places(plan, timeline, of_tensor, of_step);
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

/// A layer stands where it first takes another's result or, failing that, where its own largest is first computed.
/// What needs neither, such as clearing a sum, may come long before.
fn own_places<'a>(
    plan: &Plan,
    timeline: &Timeline<'_>,
    of_tensor: &[&'a str],
    of_step: &[&'a str],
) -> HashMap<&'a str, Place> {
    // A target may be prepared at any time, but the first input is where the model begins.
    let is_first_input = |id: TensorId| plan.inputs.first().is_some_and(|port| port.name == plan[id].name);
    let is_result =
        |id: TensorId| matches!(plan[id].role, Role::Activation | Role::Saved | Role::Output) || is_first_input(id);
    let mut candidates = Vec::new();
    for (step, event) in timeline.events.iter().enumerate() {
        let is_outside_forward = event.dispatch.is_none() || stem(&event.name) != event.name;
        let bytes = event.writes.first().map_or(Bytes(0), |&id| plan[id].bytes);
        // Beside the kernel's own layer, those that are fused into it have their results or weights here.
        let weights = event.reads.iter().filter(|&&id| plan[id].role == Role::Weight);
        let fused = event.writes.iter().chain(weights).map(|id| (of_tensor[id.0], true));
        for (layer, is_fused) in fused.chain([(of_step[step], false)]) {
            let follows = event.reads.iter().any(|&id| is_result(id) && of_tensor[id.0] != layer);
            let rank = (is_outside_forward, (!follows).then_some(Reverse(bytes)));
            candidates.push((rank, Place { is_outside_forward, step, is_fused }, layer));
        }
    }
    candidates.sort();
    // Of the places of one layer, the last stays.
    let mut places = HashMap::from_iter(of_tensor.iter().map(|&layer| (layer, Place::LAST)));
    places.extend(candidates.into_iter().rev().map(|(_, place, layer)| (layer, place)));
    places.extend(plan.inputs.first().map(|port| (of_tensor[port.tensor.0], Place::default())));
    places
}
