//! Generates text with a language model.

mod sampling;
mod scorer;

use std::time::{Duration, Instant};

use self::sampling::Sampler;
pub use self::sampling::Sampling;
use self::scorer::Scorer;
pub(super) use self::scorer::language_inputs;
use super::compiled::Compiled;
use crate::data::text::{ChatTemplate, Message, Speller, Tokenizer};
use crate::failure::{Failure, Result};
use crate::model::language::{Body, LanguageModel};
use crate::{Manifest, ModelSource, Remedy, Session, Setting, WeightUse};

#[derive(Clone, Debug)]
pub enum Prompt {
    /// A conversation, to which the assistant replies. A model without a chat template continues a single message.
    Chat(Vec<Message>),
    /// A text to continue as it is.
    Raw(String),
}

/// A user's message.
impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Chat(vec![Message::new("user", text)])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The model gave an end token.
    EndToken,
    MaxTokens,
    /// The context has no room for another token.
    Context,
}

impl Ending {
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end_token",
            Self::MaxTokens => "max_tokens",
            Self::Context => "context",
        }
    }
}

/// A reply, as far as it has come.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reply {
    pub text: String,
    /// The new ids, with the end token.
    pub tokens: Vec<u32>,
    pub ending: Option<Ending>,
    pub prompt_tokens: usize,
    /// Those of the prompt that an earlier reply had left in the cache.
    pub cached_tokens: usize,
    /// Until the first new token.
    pub prompt_time: Duration,
    /// For all later ones.
    pub time: Duration,
}

impl Reply {
    /// Of those that had to run.
    pub fn prompt_tokens_per_second(&self) -> f64 {
        per_second(self.prompt_tokens - self.cached_tokens, self.prompt_time)
    }

    pub fn tokens_per_second(&self) -> f64 {
        per_second(self.tokens.len().saturating_sub(1), self.time)
    }
}

fn per_second(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// A language model with its tokenizer. It keeps its cache from one prompt to the next, so the start that they share
/// does not run again.
pub struct Generator {
    model: LanguageModel,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    session: Session,
    scorer: Option<Scorer>,
    reply: Reply,
    /// None once the reply has ended.
    turn: Option<Turn>,
}

struct Turn {
    /// The prompt and the reply.
    text: Vec<u32>,
    sampler: Sampler,
    speller: Speller,
    max_tokens: usize,
}

impl Generator {
    /// Reads the model's files, and downloads those that it must.
    pub fn open(source: impl Into<ModelSource>, session: Session) -> Result<Self> {
        let source = source.into();
        let Some(model) = source.language_model(WeightUse::PretrainedByDefault, &*session.planner.monitor)? else {
            return Err(source.why_it_cannot_generate());
        };
        let read = Tokenizer::of(&model.files).and_then(|it| Ok((it, ChatTemplate::of(&model.files)?)));
        let (tokenizer, template) = read.map_err(|error| Failure::from(error).within(&source.name))?;
        Ok(Self { model, tokenizer, template, session, scorer: None, reply: Reply::default(), turn: None })
    }

    /// Compiles the model and takes all its device memory, which the first prompt does otherwise.
    pub fn load(&mut self) -> Result<&Manifest> {
        Ok(loaded(&mut self.scorer, &self.model, &self.session)?.executor.manifest())
    }

    /// Whether it has a chat template.
    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// Starts a reply, in place of any that has not ended. [`advance`](Self::advance) computes it.
    pub fn begin(&mut self, prompt: &Prompt, sampling: &Sampling) -> Result<()> {
        let (text, sampler) = (self.tokens(prompt)?, Sampler::new(sampling, &self.model.habits)?);
        self.check_fits(&text)?;
        let new = loaded(&mut self.scorer, &self.model, &self.session)?.turn_to(&text);
        // A tokenizer may drop the space before a text's first word, but not before one that continues it.
        let continues = matches!(prompt, Prompt::Raw(_)) || !self.can_chat();
        let speller = self.tokenizer.speller(if continues { text.clone() } else { Vec::new() });
        let max_tokens = sampling.max_tokens.or(self.model.habits.max_tokens).unwrap_or(usize::MAX);
        let ending = (max_tokens == 0).then_some(Ending::MaxTokens);
        self.reply = Reply { prompt_tokens: text.len(), cached_tokens: text.len() - new, ending, ..Reply::default() };
        self.turn = ending.is_none().then_some(Turn { text, sampler, speller, max_tokens });
        Ok(())
    }

    /// Runs one chunk of the prompt or one token, and gives the whole characters that this adds to the reply, which
    /// may be none. Gives None once the reply has ended.
    pub fn advance(&mut self) -> Result<Option<String>> {
        let (Some(turn), Some(scorer)) = (&mut self.turn, &mut self.scorer) else { return Ok(None) };
        let (reply, start) = (&mut self.reply, Instant::now());
        let chosen = scorer.advance(&turn.text, turn.sampler.candidates)?.map(|scored| turn.sampler.choose(scored));
        *(if reply.tokens.is_empty() { &mut reply.prompt_time } else { &mut reply.time }) += start.elapsed();
        let Some(id) = chosen else { return Ok(Some(String::new())) };
        turn.text.push(id);
        reply.tokens.push(id);
        let endings = [
            (Ending::EndToken, self.model.habits.ends.contains(&id)),
            (Ending::MaxTokens, reply.tokens.len() == turn.max_tokens),
            (Ending::Context, turn.text.len() > self.model.context),
        ];
        reply.ending = endings.into_iter().find_map(|(ending, holds)| holds.then_some(ending));
        let mut piece = if reply.ending == Some(Ending::EndToken) { String::new() } else { turn.speller.push(id)? };
        if reply.ending.is_some() {
            piece += &turn.speller.rest()?;
            self.turn = None;
        }
        reply.text += &piece;
        Ok(Some(piece))
    }

    /// Computes a whole reply. `show` gets each piece of its text as it comes.
    pub fn generate(&mut self, prompt: &Prompt, sampling: &Sampling, mut show: impl FnMut(&str)) -> Result<&Reply> {
        self.begin(prompt, sampling)?;
        while let Some(piece) = self.advance()? {
            show(&piece);
        }
        Ok(&self.reply)
    }

    /// The latest.
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The ids that the model reads for a prompt.
    pub fn tokens(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(match (prompt, &self.template) {
            (Prompt::Raw(text), _) => self.tokenizer.encode(text, true)?,
            (Prompt::Chat(messages), _) if messages.is_empty() => Vec::new(),
            (Prompt::Chat(messages), Some(template)) => self.tokenizer.encode(&template.render(messages)?, false)?,
            (Prompt::Chat(messages), None) => match &messages[..] {
                [only] if only.role == "user" => self.tokenizer.encode(&only.content, true)?,
                _ => {
                    return Err(Failure::unsuitable(
                        "the model has no chat template, so it continues one text and takes no conversation or system message",
                    ));
                }
            },
        })
    }

    /// Each id's score as the token after these: its logit, under the model's repetition penalty.
    pub fn scores(&mut self, text: &[u32]) -> Result<Vec<f32>> {
        self.check_fits(text)?;
        let scorer = loaded(&mut self.scorer, &self.model, &self.session)?;
        loop {
            if let Some(scored) = scorer.advance(text, usize::MAX)? {
                return Ok(scored.into_iter().map(|it| it.1).collect());
            }
        }
    }

    fn check_fits(&self, text: &[u32]) -> Result<()> {
        let (length, context) = (text.len(), self.model.context);
        if length == 0 {
            return Err(Failure::settings("the prompt is empty; give some text"));
        } else if length > context {
            let longer = Remedy::Raise(Setting::Context);
            let longer = if matches!(self.model.body, Body::Artifact(_)) { longer.recompiled() } else { longer };
            let problem = format!("the prompt has {length} tokens, and the context holds {context}");
            return Err(Failure::settings(problem).trying([longer, Remedy::other("a shorter prompt")]));
        }
        Ok(())
    }
}

fn loaded<'a>(scorer: &'a mut Option<Scorer>, model: &LanguageModel, session: &Session) -> Result<&'a mut Scorer> {
    Ok(match scorer {
        Some(scorer) => scorer,
        None => scorer.insert(Scorer::new(Compiled::of_language(model, &session.planner)?.load(session)?)),
    })
}
