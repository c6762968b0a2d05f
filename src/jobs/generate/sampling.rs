//! Chooses a token by the scores, as transformers does.

use crate::data::text::Habits;
use crate::failure::{Failure, Result};

/// What is not given is as the model's `generation_config.json` has it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens. A reply also ends with the model's end token, and with the context.
    pub max_tokens: Option<usize>,
    /// 0 takes the best token each time. The higher, the more evenly tokens are drawn.
    pub temperature: Option<f32>,
    /// Draws among so many of the best tokens, or for 0 among all.
    pub top_k: Option<usize>,
    /// Of those, among the fewest whose probabilities add up to this.
    pub top_p: Option<f32>,
    /// One seed gives one reply. By default each is new.
    pub seed: Option<u64>,
}

pub(super) struct Sampler {
    /// How many of the best scores it needs.
    pub candidates: usize,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(asked: &Sampling, habits: &Habits) -> Result<Self> {
        let samples = habits.samples || asked.top_p.is_some() || asked.top_k.is_some();
        let temperature = asked.temperature.unwrap_or(if samples { habits.temperature } else { 0.0 });
        let top_p = asked.top_p.unwrap_or(habits.top_p);
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Failure::settings(format!("the temperature is {temperature}; give 0 or more")));
        } else if !(0.0..=1.0).contains(&top_p) {
            return Err(Failure::settings(format!("top-p is {top_p}; give a share from 0 to 1")));
        }
        let candidates = match asked.top_k.unwrap_or(habits.top_k) {
            _ if temperature == 0.0 => 1,
            0 => usize::MAX,
            count => count,
        };
        let random = asked.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Self { candidates, temperature, top_p, min_p: habits.min_p, random })
    }

    pub fn choose(&mut self, mut scored: Vec<(u32, f32)>) -> u32 {
        scored.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        scored.truncate(self.candidates);
        let (best_id, best) = scored[0];
        // Each one's probability, as a share of the best one's.
        let weights = Vec::from_iter(scored.iter().map(|it| f64::from((it.1 - best) / self.temperature).exp()));
        let enough = f64::from(self.top_p) * weights.iter().sum::<f64>();
        let (mut total, mut bounds) = (1.0, vec![1.0]);
        for &weight in &weights[1..] {
            if total >= enough || weight < self.min_p.into() {
                break;
            }
            total += weight;
            bounds.push(total);
        }
        let drawn = self.random.f64() * total;
        scored.get(bounds.partition_point(|&bound| bound <= drawn)).map_or(best_id, |it| it.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::text::TextFiles;

    /// Of ids whose probabilities at a temperature of 1 are 0.1, 0.4, 0.3 and 0.2.
    fn shares(asked: Sampling, min_p: f32) -> [f32; 4] {
        let habits = Habits { min_p, ..Habits::of(&TextFiles::default()).unwrap() };
        let (mut sampler, mut shares) =
            (Sampler::new(&Sampling { seed: Some(1), ..asked }, &habits).unwrap(), [0.0; 4]);
        for _ in 0..20_000 {
            shares[sampler.choose((0..).zip([0.1, 0.4, 0.3, 0.2].map(f32::ln)).collect()) as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn tokens_are_drawn_as_often_as_the_settings_say() {
        let warm = |temperature| Sampling { temperature: Some(temperature), ..Sampling::default() };
        let cases = [
            (Sampling::default(), 0.0, [0.0, 1.0, 0.0, 0.0]),
            (warm(1.0), 0.0, [1.0, 4.0, 3.0, 2.0]),
            (warm(0.5), 0.0, [1.0, 16.0, 9.0, 4.0]),
            (warm(1.0), 0.4, [0.0, 4.0, 3.0, 2.0]),
            (Sampling { top_k: Some(2), ..Sampling::default() }, 0.0, [0.0, 4.0, 3.0, 0.0]),
            (Sampling { top_p: Some(0.75), ..Sampling::default() }, 0.0, [0.0, 4.0, 3.0, 2.0]),
            (Sampling { top_p: Some(0.75), top_k: Some(3), ..warm(1.0) }, 0.0, [0.0, 4.0, 3.0, 0.0]),
            (Sampling { top_p: Some(0.0), ..warm(1.0) }, 0.0, [0.0, 1.0, 0.0, 0.0]),
        ];
        for (asked, min_p, odds) in cases {
            let (got, total) = (shares(asked.clone(), min_p), odds.iter().sum::<f32>());
            assert!(got.iter().zip(odds).all(|(got, odds)| (got - odds / total).abs() < 0.01), "{asked:?}: {got:?}");
        }
    }
}
