//! How a model's authors want it to choose tokens: `generation_config.json`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{TextError, TextFiles};

/// No token depends on these. `max_length` is a default that the context replaces.
const HARMLESS: [&str; 13] = [
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "early_stopping",
    "length_penalty",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
];

/// With transformers' defaults.
#[derive(Clone, Debug)]
pub struct Habits {
    /// Whether to draw tokens, and not to take the best.
    pub samples: bool,
    pub temperature: f32,
    /// How many of the best tokens to draw from, or 0 for all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub max_tokens: Option<usize>,
    /// The ids that end a text.
    pub ends: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct Stored {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
    eos_token_id: Option<Ids>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a number or a list of numbers")]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

impl Habits {
    pub fn of(files: &TextFiles) -> Result<Self, TextError> {
        let stored: Stored = files.parsed(TextFiles::GENERATION)?;
        let neutral = json!({
            "diversity_penalty": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "epsilon_cutoff": 0,
            "eta_cutoff": 0, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beam_groups": 1,
            "num_beams": 1, "num_return_sequences": 1, "typical_p": 1,
        });
        let asks_for_something = |(key, value): &(&String, &Value)| {
            let is_neutral = value.is_number() && neutral[key].as_f64() == value.as_f64();
            !(value.is_null() || **value == false || is_neutral || HARMLESS.contains(&key.as_str()))
        };
        if let Some((key, value)) = stored.others.iter().find(asks_for_something) {
            let cause = format!(
                "`{key}` is {:.60}, which is not supported; delete it in a copy of the folder",
                value.to_string()
            );
            return Err(TextError::of(TextFiles::GENERATION)(cause));
        }
        if let Some(penalty) = stored.repetition_penalty.filter(|&penalty| penalty <= 0.0) {
            return Err(TextError::of(TextFiles::GENERATION)(format!(
                "`repetition_penalty` is {penalty}; it must be above 0"
            )));
        }
        let ends = stored.eos_token_id.or(files.parsed::<Stored>(TextFiles::CONFIG)?.eos_token_id);
        Ok(Self {
            samples: stored.do_sample == Some(true),
            temperature: stored.temperature.unwrap_or(1.0),
            top_k: stored.top_k.unwrap_or(50),
            top_p: stored.top_p.unwrap_or(1.0),
            min_p: stored.min_p.unwrap_or(0.0),
            repetition_penalty: stored.repetition_penalty.unwrap_or(1.0),
            max_tokens: stored.max_new_tokens,
            ends: match ends {
                None => Vec::new(),
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Several(ids)) => ids,
            },
        })
    }
}
