//! Reads the data in a Python pickle of protocol 2 to 5. Nothing is imported or called: a call becomes the list of its
//! parts, and an opcode that plain data has no need of is refused.

use std::collections::HashMap;
use std::rc::Rc;

#[derive(Clone)]
pub(super) enum Value {
    /// Booleans too.
    Int(i64),
    /// Bytes, or text in Latin-1, which is how Python 3 writes bytes under protocol 2.
    Bytes(Rc<[u8]>),
    /// A list, a tuple, a call, or a dictionary's keys and values in turn.
    Items(Vec<Value>),
    Other,
}

impl Value {
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    pub fn entry(&self, key: &str) -> Option<&Self> {
        self.items().chunks_exact(2).find(|pair| pair[0].is_text(key)).map(|pair| &pair[1])
    }

    /// The elements of a row-major NumPy array of `uint8` with this shape.
    pub fn byte_matrix(&self, rows: usize, columns: usize) -> Option<&[u8]> {
        let is_shape =
            |value: &Self| value.items().iter().map(Self::as_int).eq([rows, columns].map(|size| Some(size as i64)));
        let elements = match self.items().last()?.items() {
            [_, shape, _, Self::Int(0), elements] if is_shape(shape) => elements,
            [elements, _, shape, order] if is_shape(shape) && order.is_text("C") => elements,
            _ => return None,
        };
        match elements.encoded().unwrap_or(elements) {
            Self::Bytes(bytes) if bytes.len() == rows * columns => Some(bytes),
            _ => None,
        }
    }

    fn items(&self) -> &[Self] {
        if let Self::Items(items) = self { items } else { &[] }
    }

    fn is_text(&self, text: &str) -> bool {
        matches!(self, Self::Bytes(bytes) if **bytes == *text.as_bytes())
            || self.encoded().is_some_and(|it| it.is_text(text))
    }

    /// Under protocol 2, Python 3 writes bytes as the first argument of a call.
    fn encoded(&self) -> Option<&Self> {
        self.items().last()?.items().first()
    }

    fn depth(&self) -> usize {
        1 + self.items().iter().map(Self::depth).max().unwrap_or(0)
    }
}

/// Bounds the recursion that dropping a value takes.
const DEEPEST: usize = 32;

pub(super) fn parse(mut rest: &[u8]) -> Option<Value> {
    let (mut stack, mut marks, mut memo) = (Vec::<Value>::new(), Vec::new(), HashMap::new());
    loop {
        let opcode = *rest.split_off_first()?;
        // The width of the number that follows the opcode.
        let width = match opcode {
            0x80 | b'K' | b'U' | b'C' | 0x8c | b'q' | b'h' => 1,
            b'M' => 2,
            b'J' | b'T' | b'B' | b'X' | b'r' | b'j' => 4,
            0x8d | 0x8e | 0x95 | 0x96 => 8,
            _ => 0,
        };
        let number = rest.split_off(..width)?.iter().rfold(0usize, |number, &byte| number << 8 | usize::from(byte));
        let value = match opcode {
            b'.' => return stack.pop(),
            0x80 | 0x95 | 0x98 => continue,
            b'(' => {
                marks.push(stack.len());
                continue;
            }
            // Only names and keys are ever looked up again, so containers are not kept.
            b'q' | b'r' | 0x94 => {
                let kept = Some(stack.last()?).filter(|value| !matches!(value, Value::Items(_))).cloned();
                memo.insert(if opcode == 0x94 { memo.len() } else { number }, kept.unwrap_or(Value::Other));
                continue;
            }
            b'h' | b'j' => memo.get(&number)?.clone(),
            b'K' | b'M' => Value::Int(number as i64),
            b'J' => Value::Int((number as i32).into()),
            0x88 | 0x89 => Value::Int((opcode == 0x88).into()),
            b'N' => Value::Other,
            b'U' | b'C' | b'T' | b'B' | 0x8e | 0x96 => Value::Bytes(rest.split_off(..number)?.into()),
            0x8c | b'X' | 0x8d => {
                let text = str::from_utf8(rest.split_off(..number)?).ok()?;
                text.chars()
                    .map(|character| u8::try_from(character).ok())
                    .collect::<Option<_>>()
                    .map_or(Value::Other, Value::Bytes)
            }
            b'c' => {
                rest = rest.splitn(3, |&byte| byte == b'\n').nth(2)?;
                Value::Other
            }
            b')' | b']' | b'}' => Value::Items(Vec::new()),
            b't' => Value::Items(stack.split_off(marks.pop().filter(|&start| start <= stack.len())?)),
            0x85..=0x87 | b'R' | b'b' | 0x93 => {
                let count = if (0x85..=0x87).contains(&opcode) { usize::from(opcode - 0x84) } else { 2 };
                let start = stack.len().checked_sub(count)?;
                Value::Items(stack.split_off(start))
            }
            b'a' | b's' | b'e' | b'u' => {
                let start = match opcode {
                    b'a' => stack.len().checked_sub(1),
                    b's' => stack.len().checked_sub(2),
                    _ => marks.pop(),
                };
                let added = stack.split_off(start.filter(|&start| start <= stack.len())?);
                let Value::Items(mut items) = stack.pop()? else { return None };
                items.extend(added);
                Value::Items(items)
            }
            _ => return None,
        };
        stack.push(Some(value).filter(|value| value.depth() <= DEEPEST)?);
    }
}
