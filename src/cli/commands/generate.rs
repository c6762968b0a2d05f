use std::io::{self, IsTerminal, Write};

use serde_json::{Value, json};

use crate::cli::device::DeviceArgs;
use crate::cli::report::{Outcome, Report, message};
use crate::cli::shapes::size;
use crate::data::text::Message;
use crate::failure::Result;
use crate::jobs::{Ending, Prompt, Sampling};
use crate::{Cause, Failure, Generator, ModelSource};

#[derive(clap::Args)]
pub struct Args {
    /// hf:OWNER/REPO, a folder with such files, or a .tenure artifact
    model: String,
    /// Without one, each line that you type is a turn of a chat; - reads a whole prompt from stdin
    prompt: Option<String>,
    /// The most tokens to hold, of prompts and replies together [default: up to 2048]
    #[arg(long, value_name = "TOKENS", value_parser = size)]
    context: Option<usize>,
    /// The most tokens of a reply [default: until the model or the context ends it]
    #[arg(long, value_name = "N", value_parser = size)]
    max_tokens: Option<usize>,
    /// 0 takes the best token each time; the higher, the more varied the text [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw among so many of the best tokens, or for 0 among all [default: the model's, or 50]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw among the fewest whose probabilities add up to this [default: the model's]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw the same tokens each time
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The message that tells the assistant how to behave
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, requires = "prompt")]
    raw: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn execute(args: Args, as_json: bool) -> Outcome {
    let Args { max_tokens, temperature, top_k, top_p, seed, context, .. } = args;
    let source = ModelSource { context, ..(*args.model).into() };
    let generator = Generator::open(source, args.device.choices().open()?)?;
    let mut talk = Talk { generator, sampling: Sampling { max_tokens, temperature, top_k, top_p, seed }, as_json };
    let mut messages = Vec::from_iter(args.system.map(|text| Message::new("system", text)));
    let Some(mut text) = args.prompt else { return Ok(Report::new(Vec::new(), talk.chat(messages)?)) };
    if text == "-" {
        text =
            io::read_to_string(io::stdin()).map_err(|error| Failure::from(error).within("cannot read the prompt"))?;
        text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    }
    messages.push(Message::new("user", &text));
    Ok(Report::new(Vec::new(), talk.answer(&if args.raw { Prompt::Raw(text) } else { Prompt::Chat(messages) })?))
}

struct Talk {
    generator: Generator,
    sampling: Sampling,
    as_json: bool,
}

impl Talk {
    /// Its JSON is that of the last reply, with all of them as `turns`.
    fn chat(&mut self, mut messages: Vec<Message>) -> Result<Value> {
        if !self.generator.can_chat() {
            return Err(Failure::settings("the model has no chat template; give a prompt for it to continue"));
        }
        self.generator.load()?;
        let (mut turns, mut lines, is_typed) = (Vec::new(), io::stdin().lines(), io::stdin().is_terminal());
        loop {
            if is_typed {
                eprint!("{}> ", if turns.is_empty() { "Type a message, or Ctrl-D to leave\n" } else { "" });
            }
            let Some(line) = lines.next().transpose()? else { break };
            let line = line.trim_start_matches('\u{feff}');
            if line.trim().is_empty() {
                continue;
            }
            let asked = [&messages[..], &[Message::new("user", line)]].concat();
            match self.answer(&Prompt::Chat(asked.clone())) {
                // A message that is too long must not cost the conversation.
                Err(failure) if is_typed && matches!(failure.cause(), Cause::Settings) => {
                    eprintln!("error: {}", message(&failure))
                }
                answered => {
                    turns.push(answered?);
                    messages = [asked, vec![Message::new("assistant", &self.generator.reply().text)]].concat();
                }
            }
        }
        let mut json = turns.last().cloned().unwrap_or(json!({}));
        json["turns"] = turns.into();
        Ok(json)
    }

    fn answer(&mut self, prompt: &Prompt) -> Result<Value> {
        self.generator.begin(prompt, &self.sampling)?;
        while let Some(piece) = self.generator.advance()? {
            if !self.shows(&piece)? {
                break;
            }
        }
        self.shows("\n")?;
        let (planned, reply) = (self.generator.load()?.plans[0].total_bytes(), self.generator.reply());
        let (read, written) = (reply.prompt_tokens_per_second(), reply.tokens_per_second());
        let (old, new) = (reply.prompt_tokens, reply.tokens.len());
        if reply.ending == Some(Ending::Context) {
            eprintln!("warning: the reply is cut short, since the context is full; try a larger --context");
        }
        eprintln!("[prompt: {old} tokens at {read:.1}/s; reply: {new} at {written:.1}/s; planned memory: {planned}]");
        Ok(json!({
            "text": reply.text,
            "tokens": reply.tokens,
            "ending": reply.ending.map(Ending::name),
            "prompt_tokens": old,
            "cached_tokens": reply.cached_tokens,
            "prompt_tokens_per_s": read,
            "tokens_per_s": written,
            "planned_bytes": planned.0,
        }))
    }

    /// False once the reader has gone.
    fn shows(&self, text: &str) -> io::Result<bool> {
        let (mut out, text) = (io::stdout(), if self.as_json { "" } else { text });
        match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true),
        }
    }
}
