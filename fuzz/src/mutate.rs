//! Changes that mostly keep a file's syntax, and so reach the code behind its parser.

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};
use serde_json::Value;

pub type Mutation = fn(&[u8], &mut Rng) -> Vec<u8>;

/// As libFuzzer wants it: changes the first `size` bytes, and gives their new count.
pub fn in_place(mutation: Mutation, bytes: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
    let changed = mutation(&bytes[..size], &mut Rng::with_seed(seed.into()));
    let size = changed.len().min(most);
    bytes[..size].copy_from_slice(&changed[..size]);
    size
}

/// For a file of any format.
pub fn raw(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let (mut bytes, at) = (bytes.to_vec(), random.usize(..=bytes.len()));
    let end = bytes.len().min(at + random.usize(1..=8));
    match random.u8(..6) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => drop(bytes.splice(at..bytes.len().min(at + 1), number(1, random).to_string().into_bytes())),
        3 => bytes[at..end].copy_from_slice(&number(1, random).to_le_bytes()[..end - at]),
        _ => bytes[at..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
    bytes
}

/// Near the old one, small, or at the edge of a type.
fn number(old: i64, random: &mut Rng) -> i64 {
    match random.u8(..8) {
        0 | 1 => old.wrapping_add(random.i64(-4..=4)),
        2 => old.wrapping_mul(2),
        3 => [i32::MAX.into(), i32::MIN.into(), 1 << 32, 1 << 44, i64::MAX, i64::MIN][random.usize(..6)],
        _ => random.i64(-2..=9),
    }
}

/// A field of a protobuf message, with its key, read without a schema.
#[derive(Clone)]
struct Field(u64, Content);

#[derive(Clone)]
enum Content {
    Number(u64),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

const LENGTH_DELIMITED: u64 = 2;

fn fields(mut rest: &[u8], depth: usize) -> Option<Vec<Field>> {
    let mut found = Vec::new();
    while !rest.is_empty() {
        let key = decode_varint(&mut rest).ok().filter(|key| (8..256).contains(key))?;
        let content = match key % 8 {
            0 => Content::Number(decode_varint(&mut rest).ok()?),
            5 => Content::Bytes(rest.split_off(..4)?.into()),
            LENGTH_DELIMITED => {
                let length = decode_varint(&mut rest).ok()? as usize;
                let bytes = rest.split_off(..length)?;
                let message = (depth > 0 && !is_name(bytes)).then(|| fields(bytes, depth - 1)).flatten();
                message.map_or_else(|| Content::Bytes(bytes.into()), Content::Message)
            }
            _ => return None,
        };
        found.push(Field(key, content));
    }
    Some(found)
}

fn is_name(bytes: &[u8]) -> bool {
    bytes.iter().all(u8::is_ascii_graphic)
}

fn encoded(message: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Field(key, content) in message {
        encode_varint(*key, &mut bytes);
        let payload = match content {
            Content::Number(value) => {
                encode_varint(*value, &mut bytes);
                continue;
            }
            Content::Bytes(payload) => payload.clone(),
            Content::Message(inner) => encoded(inner),
        };
        if key % 8 == LENGTH_DELIMITED {
            encode_varint(payload.len() as u64, &mut bytes);
        }
        bytes.extend(payload);
    }
    bytes
}

/// Visits each field as its message and its position in that, inner ones first.
fn visit(message: &mut Vec<Field>, visitor: &mut impl FnMut(&mut Vec<Field>, usize)) {
    for at in (0..message.len()).rev() {
        if let Content::Message(inner) = &mut message[at].1 {
            visit(inner, visitor);
        }
        visitor(message, at);
    }
}

/// Drops or repeats a field, or gives it another number, operator, or name from the same file.
pub fn protobuf(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let Some(mut root) = fields(bytes, 16).filter(|root| !root.is_empty() && random.u8(..10) > 0) else {
        return raw(bytes, random);
    };
    let (mut count, mut names) = (0, vec![Vec::new()]);
    visit(&mut root, &mut |message, at| {
        count += 1;
        if let Content::Bytes(name) = &message[at].1 {
            names.extend(is_name(name).then(|| name.clone()));
        }
    });
    let operators = Vec::from_iter(tenure_compiler::onnx::operators().into_iter().flat_map(|family| family.1));
    let mut countdown = random.usize(..count) as isize;
    visit(&mut root, &mut |message, at| {
        countdown -= 1;
        let Field(key, content) = &mut message[at];
        match (random.u8(..8), content) {
            _ if countdown != -1 => {}
            (0, _) | (4.., Content::Message(_)) => drop(message.remove(at)),
            (1, _) | (_, Content::Message(_)) => message.insert(at, message[at].clone()),
            (_, Content::Number(value)) => *value = number(*value as i64, random) as u64,
            (_, Content::Bytes(name)) if operators.iter().any(|operator| operator.as_bytes() == *name) => {
                *name = operators[random.usize(..operators.len())].into();
            }
            (_, Content::Bytes(name)) if is_name(name) && *key % 8 == LENGTH_DELIMITED => {
                name.clone_from(&names[random.usize(..names.len())]);
            }
            (_, Content::Bytes(elements)) => {
                let width = if elements.len() % 8 == 0 && random.u8(..4) > 0 { 8 } else { 4.min(elements.len()) };
                let (start, value) = (random.usize(..elements.len() / width) * width, number(1, random));
                let new = if width == 8 { value } else { (value as f32).to_bits().into() };
                elements[start..start + width].copy_from_slice(&new.to_le_bytes()[..width]);
            }
        }
    });
    encoded(&root)
}

/// Changes one value of the header. The checksum is left to [`read::artifact`](crate::read::artifact).
pub fn artifact(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut changed = || {
        let (start, rest) = bytes.split_at_checked(12).filter(|_| random.u8(..10) > 0)?;
        let (length, rest) = rest.split_first_chunk()?;
        let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        let mut header: Value = serde_json::from_slice(header).ok()?;
        change(&mut header, random);
        let header = header.to_string().into_bytes();
        Some([start, &(header.len() as u64).to_le_bytes(), &header, data].concat())
    };
    changed().unwrap_or_else(|| raw(bytes, random))
}

fn change(value: &mut Value, random: &mut Rng) {
    const WORDS: [&str; 9] = ["Weights", "State", "Arena", "Streamed", "Host", "Optimizer", "I64", "F16", "input"];
    // A plan has far more values than its neighbours, so containers are entered more often.
    let weight = |child: &Value| if child.is_array() || child.is_object() { 4 } else { 1 };
    let children = match value {
        Value::Array(items) if items.is_empty() || random.u8(..12) == 0 => {
            let at = random.usize(..items.len().max(1));
            return match (items.get(at).cloned(), random.bool()) {
                (Some(_), true) => drop(items.remove(at)),
                (item, _) => items.push(item.unwrap_or(0.into())),
            };
        }
        Value::Array(items) => Vec::from_iter(items),
        Value::Object(entries) => Vec::from_iter(entries.values_mut()),
        Value::Number(old) => return *value = (number(old.as_i64().unwrap_or(0), random) as u64).into(),
        Value::Bool(flag) => return *flag ^= true,
        Value::Null | Value::String(_) => return *value = WORDS[random.usize(..WORDS.len())].into(),
    };
    let mut rest = random.i32(0..children.iter().map(|child| weight(child)).sum::<i32>().max(1));
    let chosen = children.into_iter().find(|child| {
        rest -= weight(child);
        rest < 0
    });
    chosen.into_iter().for_each(|child| change(child, random));
}
