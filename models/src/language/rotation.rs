//! Rotary embeddings: how fast each pair of a head's elements turns with the token's position.

use std::f64::consts::TAU;

use super::config::{ConfigError, Keys, unsupported};

#[derive(Clone, Debug)]
pub(super) struct Rotation {
    /// For each pair, in radians for each token.
    pub speeds: Vec<f32>,
    /// Multiplies the sines and cosines.
    pub gain: f32,
    pub longest_context: usize,
}

impl Rotation {
    pub fn read(config: &mut Keys, head_width: usize, positions: usize) -> Result<Self, ConfigError> {
        let mut own = Keys(config.take("rope_scaling")?.or(config.take("rope_parameters")?).unwrap_or_default());
        let base: f64 = own.take("rope_theta")?.or(config.take("rope_theta")?).unwrap_or(10_000.0);
        [&mut own, config].into_iter().try_for_each(|keys| keys.only("partial_rotary_factor", 1))?;
        let kind = own.take::<String>("rope_type")?.or(own.take("type")?).unwrap_or("default".into());
        // In `f32`, to turn as transformers does even at late positions.
        let speed = |pair: usize| (base as f32).powf((2 * pair) as f32 / head_width as f32).recip();
        let speeds = (0..head_width.min(1 << 16) / 2).map(speed).collect();
        let mut rotation = Self { speeds, gain: 1.0, longest_context: positions };
        match &*kind {
            "default" => {}
            // It changes the speeds only beyond the longest context.
            "dynamic" => _ = own.need::<f64>("factor")?,
            "linear" => rotation.slow_down(own.need("factor")?, |_, _| 0.0),
            "llama3" => {
                let (low, high): (f64, f64) = (own.need("low_freq_factor")?, own.need("high_freq_factor")?);
                let original = own.take("original_max_position_embeddings")?.unwrap_or(positions as f64);
                rotation.slow_down(own.need("factor")?, |_, speed| (original * speed / TAU - low) / (high - low));
            }
            "yarn" => rotation.stretch_as_yarn(&mut own, base)?,
            _ => return Err(unsupported("rope_type", &kind.into(), "default, dynamic, linear, llama3 and yarn are")),
        }
        own.refuse_the_rest().map(|()| rotation)
    }

    /// Divides each speed by `factor`, but for the share of it that `kept` gives for its pair and its speed.
    fn slow_down(&mut self, factor: f64, kept: impl Fn(f64, f64) -> f64) {
        for (pair, speed) in self.speeds.iter_mut().enumerate() {
            let kept = kept(pair as f64, f64::from(*speed)).clamp(0.0, 1.0);
            *speed = (f64::from(*speed) * (kept + (1.0 - kept) / factor)) as f32;
        }
    }

    fn stretch_as_yarn(&mut self, keys: &mut Keys, base: f64) -> Result<(), ConfigError> {
        let (factor, pairs): (f64, _) = (keys.need("factor")?, self.speeds.len() as f64);
        let original = keys.take("original_max_position_embeddings")?.unwrap_or(self.longest_context as f64);
        let pair_that_turns = |times: f64| pairs * (original / (times * TAU)).ln() / base.ln();
        let low = pair_that_turns(keys.take("beta_fast")?.unwrap_or(32.0)).floor().max(0.0);
        let high = pair_that_turns(keys.take("beta_slow")?.unwrap_or(1.0)).ceil().min(2.0 * pairs - 1.0);
        keys.only("truncate", true)?;
        // Another runtime's option, which transformers leaves alone.
        keys.take::<f64>("attn_factor")?;
        self.slow_down(factor, |pair, _| 1.0 - (pair - low) / if high == low { 0.001 } else { high - low });
        self.gain = keys.take("attention_factor")?.unwrap_or((0.1 * factor.max(1.0).ln() + 1.0) as f32);
        self.longest_context = self.longest_context.max((factor * original) as usize);
        Ok(())
    }
}
