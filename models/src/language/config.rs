//! A language model's `config.json`, read as transformers reads it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tenure_core::DType;
use tenure_core::limits::MAX_ELEMENTS;

use super::rotation::Rotation;

const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
const MOST_LAYERS: usize = 1024;
/// No score depends on these.
const HARMLESS: [&str; 22] = [
    "_attn_implementation_autoset",
    "_flash_attn_2_enabled",
    "_name_or_path",
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_sequence_length",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
];
/// These ask for nothing while they are false.
const SWITCHES: [&str; 5] = ["attention_bias", "mlp_bias", "rope_interleaved", "use_mrope", "use_sliding_window"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

/// The sizes and options of a Llama, Mistral, Qwen2 or Qwen3 network.
#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    /// The most tokens that the model was made for.
    pub longest_context: usize,
    /// The type that the weights are said to have.
    pub dtype: DType,
    pub(super) width: usize,
    pub(super) inner_width: usize,
    pub(super) heads: usize,
    pub(super) key_heads: usize,
    pub(super) head_width: usize,
    pub(super) epsilon: f32,
    pub(super) rotation: Rotation,
    /// For each layer, how many of the latest tokens it attends to, if not all.
    pub(super) windows: Vec<Option<usize>>,
    pub(super) is_tied: bool,
    pub(super) has_head_norms: bool,
    pub(super) has_query_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) has_inner_bias: bool,
}

impl Config {
    /// An option that it does not know is an error, since it might change every score.
    pub fn from_json(text: &str) -> Result<Self, ConfigError> {
        let mut keys = Keys(serde_json::from_str(text).map_err(|error| ConfigError(error.to_string()))?);
        let family: String = keys.need("model_type")?;
        if !FAMILIES.contains(&&*family) {
            return Err(unsupported("model_type", &family.into(), &format!("take one of {}", FAMILIES.join(", "))));
        }
        if let Some([class]) = keys.take::<[String; 1]>("architectures")?.filter(|it| !it[0].ends_with("ForCausalLM")) {
            return Err(unsupported("architectures", &class.into(), "take a model that generates text"));
        }
        keys.only("hidden_act", "silu")?;
        let (width, heads) = (keys.size("hidden_size")?, keys.size("num_attention_heads")?);
        let (key_heads, head_width, positions) = match &*family {
            "llama" => (heads, width / heads, 2048),
            "mistral" => (8, width / heads, 131_072),
            "qwen2" => (32, width / heads, 32_768),
            _ => (32, 128, 32_768),
        };
        let key_heads = keys.size_or_none("num_key_value_heads", key_heads)?.unwrap_or(heads);
        let head_width = keys.size_or_none("head_dim", head_width)?.unwrap_or(head_width);
        if !heads.is_multiple_of(key_heads) || head_width == 0 || !head_width.is_multiple_of(4) {
            return Err(ConfigError(format!(
                "{heads} heads of width {head_width} cannot share {key_heads} keys; \
                 `num_key_value_heads` must divide `num_attention_heads`, and 4 `head_dim`"
            )));
        }
        let positions = keys.size_or_none("max_position_embeddings", positions)?.unwrap_or(positions);
        let rotation = Rotation::read(&mut keys, head_width, positions)?;
        let has_bias = matches!(&*family, "llama" | "qwen3") && keys.take("attention_bias")? == Some(true);
        let config = Self {
            vocabulary: keys.size("vocab_size")?,
            longest_context: rotation.longest_context,
            dtype: keys.dtype()?,
            width,
            inner_width: keys.size("intermediate_size")?,
            heads,
            key_heads,
            head_width,
            epsilon: keys.take("rms_norm_eps")?.unwrap_or(1e-6),
            rotation,
            windows: keys.windows(&family)?,
            is_tied: keys.take("tie_word_embeddings")? == Some(true),
            has_head_norms: family == "qwen3",
            has_query_bias: has_bias || family == "qwen2",
            has_output_bias: has_bias,
            has_inner_bias: family == "llama" && keys.take("mlp_bias")? == Some(true),
        };
        keys.0.retain(|key, value| !(HARMLESS.contains(&&**key) || SWITCHES.contains(&&**key) && *value == false));
        keys.refuse_the_rest().map(|()| config)
    }
}

/// The options that are not read yet.
pub(super) struct Keys(pub Map<String, Value>);

impl Keys {
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| ConfigError(format!("`{key}`: {error}")))
    }

    pub fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, ConfigError> {
        self.take(key)?.ok_or_else(|| ConfigError(format!("it has no `{key}`; is it a language model's?")))
    }

    /// Refuses any value but this.
    pub fn only(&mut self, key: &str, known: impl Into<Value>) -> Result<(), ConfigError> {
        let known = known.into();
        let is_same = |it: &Value| *it == known || it.is_number() && it.as_f64() == known.as_f64();
        let other = self.take::<Value>(key)?.filter(|it| !is_same(it));
        other.map_or(Ok(()), |other| Err(unsupported(key, &other, &format!("only {known} is"))))
    }

    pub fn refuse_the_rest(self) -> Result<(), ConfigError> {
        let advice = "take another model or, if no result depends on it, delete it in a copy of the folder";
        self.0.iter().find(|it| !it.1.is_null()).map_or(Ok(()), |(key, value)| Err(unsupported(key, value, advice)))
    }

    fn size(&mut self, key: &str) -> Result<usize, ConfigError> {
        match self.need(key)? {
            size @ 1..=MAX_ELEMENTS => Ok(size),
            size => Err(unsupported(key, &size.into(), &format!("it must be from 1 to {MAX_ELEMENTS}"))),
        }
    }

    /// None where the file says `null`.
    fn size_or_none(&mut self, key: &str, if_absent: usize) -> Result<Option<usize>, ConfigError> {
        match self.0.get(key) {
            None => Ok(Some(if_absent)),
            Some(Value::Null) => Ok(None),
            Some(_) => self.size(key).map(Some),
        }
    }

    fn dtype(&mut self) -> Result<DType, ConfigError> {
        let named = self.take::<String>("dtype")?.or(self.take("torch_dtype")?);
        Ok(match named.as_deref() {
            Some("bfloat16") => DType::BF16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        })
    }

    fn windows(&mut self, family: &str) -> Result<Vec<Option<usize>>, ConfigError> {
        let layers = self.size("num_hidden_layers")?;
        if layers > MOST_LAYERS {
            return Err(unsupported("num_hidden_layers", &layers.into(), &format!("the most is {MOST_LAYERS}")));
        }
        match family {
            "llama" => return Ok(vec![None; layers]),
            "mistral" => return Ok(vec![self.size_or_none("sliding_window", 4096)?; layers]),
            _ => {}
        }
        let slides = self.take("use_sliding_window")? == Some(true);
        let window = self.size_or_none("sliding_window", 4096)?.filter(|_| slides);
        let first = self.take("max_window_layers")?.unwrap_or(28);
        let Some(kinds) = self.take::<Vec<String>>("layer_types")? else {
            return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
        };
        let of_kind = |kind: &String| match &**kind {
            "full_attention" if kinds.len() == layers => Ok(None),
            "sliding_attention" if kinds.len() == layers && window.is_some() => Ok(window),
            _ => Err(unsupported("layer_types", &kinds.clone().into(), "each layer needs full or sliding attention")),
        };
        kinds.iter().map(of_kind).collect()
    }
}

pub(super) fn unsupported(key: &str, value: &Value, advice: &str) -> ConfigError {
    ConfigError(format!("`{key}` is {:.60}, which is not supported; {advice}", value.to_string()))
}
