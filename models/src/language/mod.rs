//! The network of the Llama, Mistral, Qwen2 and Qwen3 families, with a cache of its keys and values.
//!
//! A run takes some [`TOKENS`], which end the first [`FILLED`] of the text, and scores the token after them.

mod config;
mod matrices;
mod rotation;

use tenure_core::{Array, Bytes, DType, Size, Type};
use tenure_graph::ir::Func;
use tenure_graph::{Graph, Tensor, TraceError, Tracer};

pub use self::config::{Config, ConfigError};
use crate::Checkpoint;
use crate::layers::Through;

/// The input of the tokens' ids, and the dimension that counts them.
pub const TOKENS: &str = "tokens";
/// The [length](Tracer::length) of the text so far.
pub const FILLED: &str = "filled";
/// Under a penalty, the input with one bit for each id, set if the text has it. Each element holds [`BITS`] of them.
pub const SEEN: &str = "seen";
pub const BITS: usize = 16;
/// The output with each id's score.
pub const SCORES: &str = "scores";
/// The outputs with the [`BEST`] of those in order, and with their ids.
pub const BEST_SCORES: &str = "best_scores";
pub const BEST_IDS: &str = "best_ids";
pub const BEST: usize = 64;

pub struct Decoder<'a> {
    pub config: &'a Config,
    /// It tells each weight's type. Without it they have the config's.
    pub checkpoint: Option<&'a Checkpoint>,
    /// The most tokens that the cache holds.
    pub context: usize,
    pub cache: DType,
    /// Whether the matrices will be packed into a few bits.
    pub is_packed: bool,
    /// Divides the positive scores of the ids that the text has, and multiplies the negative ones.
    pub repetition_penalty: f32,
}

/// What all layers know of the tokens of a run.
struct Tokens<'t> {
    count: Size,
    filled: Size,
    positions: Tensor<'t>,
    cosines: Tensor<'t>,
    sines: Tensor<'t>,
}

impl Decoder<'_> {
    /// For up to `chunk` tokens at a time.
    pub fn graph(&self, chunk: usize) -> Result<Graph, TraceError> {
        let (tracer, config, is_tied) = (Tracer::new(), self.config, self.is_tied());
        let count = if chunk == 1 { 1.into() } else { tracer.dim(TOKENS, 1..=chunk) };
        let ids = tracer.input_of(TOKENS, DType::I32, vec![count.clone()]);
        let tokens = self.tokens(&tracer, count, tracer.length(FILLED, 1..=self.context));
        let table = tracer.scope("model.embed_tokens", || self.table(&tracer, is_tied));

        let mut x = tracer.scope("model.embed_tokens", || table.gather(0, ids));
        for (number, &window) in config.windows.iter().enumerate() {
            x = x.through(format!("model.layers.{number}"), |x| {
                let x =
                    x + self.norm(x, "input_layernorm").through("self_attn", |x| self.attention(x, &tokens, window));
                x + self.norm(x, "post_attention_layernorm").through("mlp", |x| self.feed_forward(x))
            });
        }
        let last = self.norm(x.narrow(0, &tokens.count - 1, 1), "model.norm");
        let scores = tracer.layer("lm_head", || {
            let table = if is_tied { table } else { self.table(&tracer, true) };
            last.matmul(table.transpose(0, 1))
        });

        let scores = self.penalised(scores.at(0, 0));
        let best = scores.greatest_few(BEST);
        tracer.require(scores.is_finite(), "a token's score is NaN or infinite; are the weights damaged?");
        tracer.output(BEST_IDS, best);
        tracer.output(BEST_SCORES, scores.pick(0, best));
        tracer.output(SCORES, scores);
        tracer.finish()
    }

    /// About the least memory in which a chunk runs with no layer cut into tiles: the cache, and a few of the widest
    /// activation.
    pub fn bytes_for(&self, chunk: usize) -> Bytes {
        let Config { windows, key_heads, head_width, inner_width, .. } = self.config;
        let cache = windows.len() * 2 * key_heads * self.context * head_width * self.cache.size();
        Bytes((cache + 8 * chunk * 2 * inner_width * size_of::<f32>()) as u64)
    }

    fn tokens<'t>(&self, tracer: &'t Tracer, count: Size, filled: Size) -> Tokens<'t> {
        let (rotation, positions) = (&self.config.rotation, tracer.iota(&count) + tracer.size(&filled - &count));
        let constant =
            |shape: [usize; 2], values| tracer.constant(Array::from_data(Type::new(DType::F32, shape), values));
        let speeds = constant([1, rotation.speeds.len()], rotation.speeds.clone());
        let angles = positions.cast(DType::F32).reshape(vec![count.clone(), 1.into(), 1.into(), 1.into()]) * speeds;
        let signs = constant([2, 1], vec![-rotation.gain, rotation.gain]);
        Tokens { count, filled, positions, cosines: angles.cos() * rotation.gain, sines: angles.sin() * signs }
    }

    fn attention<'t>(&self, x: Tensor<'t>, tokens: &Tokens<'t>, window: Option<usize>) -> Tensor<'t> {
        let &Config { heads, key_heads, head_width, .. } = self.config;
        let (tracer, group, Tokens { count, filled, .. }) = (x.tracer(), heads / key_heads, tokens);
        let of_tokens = |sizes: &[usize]| [vec![count.clone()], Size::all(sizes)].concat();
        let parts = [("q_proj", heads), ("k_proj", key_heads), ("v_proj", key_heads)];
        let all = self.linear(x, &parts.map(|(name, heads)| (name, heads * head_width)), self.config.has_query_bias);
        let all = all.reshape(of_tokens(&[heads + 2 * key_heads, head_width]));
        let turned = |x: Tensor<'t>, norm: &str| {
            let x = if self.config.has_head_norms { self.norm(x, norm) } else { x };
            let halves = x.reshape(of_tokens(&[x.dim(1), 2, head_width / 2]));
            (halves * tokens.cosines + halves.slice(2, 1, 2, -1) * tokens.sines).reshape(x.sizes())
        };

        // One kernel writes both the keys and the values.
        let (queries, both) = (turned(all.narrow(1, 0, heads), "q_norm"), all.narrow(1, heads, 2 * key_heads));
        let both = both.coordinates(1).less(key_heads as f32).select(turned(both, "k_norm"), both);
        let cache = tracer.cache("cache", self.cache, [2 * key_heads, self.context, head_width]);
        let cache = cache.write_rows(1, filled - count, both.transpose(0, 1));
        let [keys, values] =
            [0, key_heads].map(|at| cache.narrow(0, at, key_heads).narrow(1, 0, filled).cast(DType::F32));

        // The heads that share a key are rows of one product.
        let rows = vec![key_heads.into(), count * group as i64, head_width.into()];
        let queries = queries.reshape(of_tokens(&[key_heads, group, head_width])).transpose(0, 1).reshape(rows);
        let mut scores = (queries * (head_width as f32).powf(-0.5)).matmul(keys.transpose(1, 2));
        let positions = tokens.positions.unsqueeze(1).broadcast_to(of_tokens(&[group])).flatten(0);
        let age = positions.unsqueeze(1) - tracer.iota(filled);
        if !count.is_fixed() {
            scores = age.greater_equal(0.0).select(scores, f32::NEG_INFINITY);
        }
        if let Some(window) = window.filter(|&window| window < self.context) {
            scores = age.less(tracer.int(window)).select(scores, f32::NEG_INFINITY);
        }
        let mixed = scores.softmax(-1).matmul(values);
        let mixed = mixed.reshape(vec![key_heads.into(), count.clone(), (group * head_width).into()]).transpose(0, 1);
        self.linear(mixed.flatten(1), &[("o_proj", self.config.width)], self.config.has_output_bias)
    }

    fn feed_forward<'t>(&self, x: Tensor<'t>) -> Tensor<'t> {
        let &Config { width, inner_width, has_inner_bias, .. } = self.config;
        let both = self.linear(x, &[("gate_proj", inner_width), ("up_proj", inner_width)], has_inner_bias);
        let [gate, up] = [0, inner_width].map(|start| both.narrow(1, start, inner_width));
        self.linear(gate.silu() * up, &[("down_proj", width)], has_inner_bias)
    }

    fn norm<'t>(&self, x: Tensor<'t>, name: &str) -> Tensor<'t> {
        x.through(name, |x: Tensor<'t>| {
            let size = ((x * x).mean(&[-1], true) + self.config.epsilon).sqrt();
            x * (size.full_like(1.0) / size) * self.weight(x.tracer(), "weight", &[x.dim(-1)], false)
        })
    }

    fn penalised<'t>(&self, scores: Tensor<'t>) -> Tensor<'t> {
        let (tracer, penalty, count) = (scores.tracer(), self.repetition_penalty, self.config.vocabulary);
        if penalty == 1.0 {
            return scores;
        }
        let words = tracer.input_of(SEEN, DType::I32, [count.div_ceil(BITS), 1]);
        let bits = words.map(Func::BitAnd, &[tracer.ints((0..BITS).map(|bit| 1 << bit)).cast(DType::I32)]);
        let lowered = scores.less(0.0).select(scores * penalty, scores / penalty);
        bits.flatten(0).narrow(0, 0, count).equal(0.0).select(scores, lowered)
    }
}
