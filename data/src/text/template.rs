//! The Jinja template that writes a conversation as the text which a model was trained on.

use std::fmt::Write;

use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{TextError, TextFiles};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

pub struct ChatTemplate {
    file: &'static str,
    source: String,
    /// `bos_token` and the like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// None for a model that only continues text.
    pub fn of(files: &TextFiles) -> Result<Option<Self>, TextError> {
        let config: Map<_, _> = files.parsed(TextFiles::TOKENIZER_CONFIG)?;
        let in_config = match config.get("chat_template") {
            Some(Value::Array(named)) => named.iter().find(|it| it["name"] == "default").map(|it| &it["template"]),
            only => only,
        };
        let (file, source) = match (files.0.get(TextFiles::TEMPLATE), in_config.and_then(Value::as_str)) {
            (Some(source), _) => (TextFiles::TEMPLATE, source.as_str()),
            (None, Some(source)) => (TextFiles::TOKENIZER_CONFIG, source),
            (None, None) => return Ok(None),
        };
        // Jinja reads any line's end as `\n`. transformers' own tag only marks a reply for training.
        let source = ["{% ", "{%- "].iter().fold(source.replace("\r\n", "\n"), |source, open| {
            let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
            source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
        });
        let listed: Map<_, _> = files.parsed(TextFiles::SPECIAL_TOKENS)?;
        let special = |(key, value): (&String, &Value)| {
            let text = value.as_str().or(value["content"].as_str()).filter(|_| key.ends_with("_token"))?;
            Some((key.clone(), text.into()))
        };
        Ok(Some(Self { file, source, special_tokens: listed.iter().chain(&config).filter_map(special).collect() }))
    }

    /// The text up to where the assistant's reply begins.
    pub fn render(&self, messages: &[Message]) -> Result<String, TextError> {
        let mut environment = Environment::new();
        let syntax = minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(TextError::of(self.file))?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // As in Jinja, where templates ask so whether they were given tools.
        environment.add_test("iterable", |it: minijinja::Value| !it.is_none() && it.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
        environment.add_function("strftime_now", |format: String| {
            let mut text = String::new();
            write!(text, "{}", chrono::Local::now().format(&format)).map(|()| text).map_err(refusal)
        });
        let mut context =
            json!({ "messages": messages, "add_generation_prompt": true, "tools": null, "documents": null });
        self.special_tokens.iter().for_each(|(key, text)| context[key] = text.clone());
        environment.render_str(&self.source, minijinja::value::Serde(context)).map_err(TextError::of(self.file))
    }
}

fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
