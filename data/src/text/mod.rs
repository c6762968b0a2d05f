//! Between a language model's text and its tokens, by the files that the Hub has for it.

mod habits;
mod template;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Override};

pub use self::habits::Habits;
pub use self::template::{ChatTemplate, Message};

#[derive(Debug, thiserror::Error)]
#[error("`{file}`: {cause}")]
pub struct TextError {
    file: &'static str,
    cause: String,
}

impl TextError {
    fn of<E: ToString>(file: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self { file, cause: cause.to_string() }
    }
}

/// The text of each file by its name. Artifacts store it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TextFiles(pub BTreeMap<String, String>);

impl TextFiles {
    pub const CONFIG: &str = "config.json";
    pub const GENERATION: &str = "generation_config.json";
    const TOKENIZER: &str = "tokenizer.json";
    const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
    const SPECIAL_TOKENS: &str = "special_tokens_map.json";
    const TEMPLATE: &str = "chat_template.jinja";
    /// What a plan does not depend on.
    pub const OF_THE_TOKENIZER: [&str; 4] =
        [Self::TOKENIZER, Self::TOKENIZER_CONFIG, Self::SPECIAL_TOKENS, Self::TEMPLATE];

    /// The default, where there is no such file.
    fn parsed<T: DeserializeOwned + Default>(&self, file: &'static str) -> Result<T, TextError> {
        self.0.get(file).map_or(Ok(T::default()), |text| serde_json::from_str(text).map_err(TextError::of(file)))
    }
}

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub fn of(files: &TextFiles) -> Result<Self, TextError> {
        let missing = || failed("the model has none; transformers' `AutoTokenizer.save_pretrained` writes it");
        let text = files.0.get(TextFiles::TOKENIZER).ok_or_else(missing)?;
        tokenizers::from_str(with_llama_spaces(files)?.as_ref().unwrap_or(text)).map(Self).map_err(failed)
    }

    /// With `adds_marks` the tokenizer puts its own tokens around, as one that begins a text.
    pub fn encode(&self, text: &str, adds_marks: bool) -> Result<Vec<u32>, TextError> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) = (adds_marks, Override::Off, Override::Off);
        let encoded = self.0.encode(text, &options).wait().map_err(failed)?;
        Ok(encoded.iter().flat_map(|it| it.ids()).copied().collect())
    }

    /// For the tokens that continue these.
    pub fn speller(&self, earlier: Vec<u32>) -> Speller {
        Speller { tokenizer: self.0.clone(), earlier, waiting: Vec::new() }
    }
}

/// Turns tokens into text one by one. A token may end in the middle of a character, which then waits for the next.
/// Unlike the tokenizer's own stream, it goes on after bytes that are no character.
pub struct Speller {
    tokenizer: tokenizers::Tokenizer,
    /// The tokens of the latest piece. How a token is spelled depends on those before it.
    earlier: Vec<u32>,
    waiting: Vec<u32>,
}

impl Speller {
    pub fn push(&mut self, id: u32) -> Result<String, TextError> {
        self.waiting.push(id);
        let piece = self.rest()?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.earlier = std::mem::take(&mut self.waiting);
        Ok(piece)
    }

    /// What still waits, with U+FFFD for a part of a character.
    pub fn rest(&self) -> Result<String, TextError> {
        let spelled = |ids: &[u32]| self.tokenizer.decode(ids, &DecodeOptions::default()).map_err(failed);
        let both = spelled(&[&self.earlier[..], &self.waiting].concat())?;
        both.strip_prefix(&spelled(&self.earlier)?).map_or_else(|| spelled(&self.waiting), |new| Ok(new.into()))
    }
}

/// For Llama's SentencePiece tokenizers, transformers lets their config say where a space is added, and not the file.
fn with_llama_spaces(files: &TextFiles) -> Result<Option<String>, TextError> {
    let (model, config): (Value, Value) =
        (files.parsed(TextFiles::CONFIG)?, files.parsed(TextFiles::TOKENIZER_CONFIG)?);
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if model["model_type"] != "llama" || !class.starts_with("LlamaTokenizer") {
        return Ok(None);
    }
    let mut file: Value = files.parsed(TextFiles::TOKENIZER)?;
    let scheme = match (config["add_prefix_space"] != false, config["legacy"] == true) {
        _ if file["model"]["byte_fallback"] != true => return Ok(None),
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    file["normalizer"] = Value::Null;
    file["pre_tokenizer"] =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
    Ok(Some(file.to_string()))
}

fn failed(cause: impl ToString) -> TextError {
    TextError::of(TextFiles::TOKENIZER)(cause)
}
