//! The means by which [`format`](super::format) pairs each type with its stored form.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A type that has a stored form.
pub(super) trait Storable: Sized {
    type Stored: Serialize + DeserializeOwned;

    fn stored(&self) -> Self::Stored;

    fn restored(stored: Self::Stored) -> Self;

    /// From the JSON of its stored form. What serde derives for that would add a tenth to a browser's download.
    fn read(json: &Value) -> Result<Self, String>;
}

/// A key that is missing reads as null.
pub(super) fn read_key<T: Storable>(object: &Value, key: &str) -> Result<T, String> {
    T::read(&object[key]).map_err(|fault| within(key, fault))
}

/// Not generic, so that a browser downloads it once.
fn within(key: &str, fault: String) -> String {
    format!("`{key}`: {fault}")
}

/// The name of an enum's variant, and its content.
pub(super) fn variant_of(json: &Value) -> Option<(&str, &Value)> {
    match json {
        Value::String(name) => Some((name, &Value::Null)),
        Value::Object(only) if only.len() == 1 => only.iter().next().map(|(name, content)| (name.as_str(), content)),
        _ => None,
    }
}

/// Declares the stored form of a struct, as `key = field: its type`.
macro_rules! stored_struct {
    ($stored:ident for $own:path { $($key:ident = $field:ident: $ty:ty),* $(,)? }) => {
        #[derive(Serialize, Deserialize)]
        pub(super) struct $stored { $($key: <$ty as Storable>::Stored),* }

        impl Storable for $own {
            type Stored = $stored;

            fn stored(&self) -> $stored {
                $stored { $($key: self.$field.stored()),* }
            }

            fn restored(stored: $stored) -> Self {
                Self { $($field: <$ty>::restored(stored.$key)),* }
            }

            fn read(json: &Value) -> Result<Self, String> {
                Ok(Self { $($field: read_key(json, stringify!($key))?),* })
            }
        }
    };
}

/// Declares the stored form of an enum, as its variants with the types of their fields.
macro_rules! stored_enum {
    ($stored:ident for $own:path { $($variant:ident $({ $($field:ident: $ty:ty),* })? $(($only:ident: $inner:ty))?),* $(,)? }) => {
        #[derive(Serialize, Deserialize)]
        pub(super) enum $stored {
            $($variant $({ $($field: <$ty as Storable>::Stored),* })? $((<$inner as Storable>::Stored))?),*
        }

        impl Storable for $own {
            type Stored = $stored;

            fn stored(&self) -> $stored {
                match self {
                    $(Self::$variant $({ $($field),* })? $(($only))? => {
                        $stored::$variant $({ $($field: $field.stored()),* })? $(($only.stored()))?
                    })*
                }
            }

            fn restored(stored: $stored) -> Self {
                match stored {
                    $($stored::$variant $({ $($field),* })? $(($only))? => {
                        Self::$variant $({ $($field: <$ty>::restored($field)),* })? $((<$inner>::restored($only)))?
                    })*
                }
            }

            fn read(json: &Value) -> Result<Self, String> {
                match variant_of(json) {
                    $(Some((stringify!($variant), _content)) => Ok(Self::$variant
                        $({ $($field: read_key(_content, stringify!($field))?),* })? $((<$inner>::read(_content)?))?
                    ),)*
                    _ => Err("it names no known variant".into()),
                }
            }
        }
    };
}

/// Declares the stored form of a type by its two conversions.
macro_rules! stored_as {
    ($own:ty => $stored:ty, $to:expr, $from:expr) => {
        impl Storable for $own {
            type Stored = $stored;

            fn stored(&self) -> $stored {
                $to(self)
            }

            fn restored(stored: $stored) -> Self {
                $from(stored)
            }

            fn read(json: &Value) -> Result<Self, String> {
                <$stored>::deserialize(json).map(Self::restored).map_err(|error| error.to_string())
            }
        }
    };
    ($($plain:ty),*) => { $(stored_as!($plain => $plain, Clone::clone, std::convert::identity);)* };
}

pub(super) use {stored_as, stored_enum, stored_struct};

impl<T: Storable> Storable for Vec<T> {
    type Stored = Vec<T::Stored>;

    fn stored(&self) -> Self::Stored {
        self.iter().map(T::stored).collect()
    }

    fn restored(stored: Self::Stored) -> Self {
        stored.into_iter().map(T::restored).collect()
    }

    fn read(json: &Value) -> Result<Self, String> {
        let mut items = Vec::new();
        for item in json.as_array().ok_or("it is no list")? {
            items.push(T::read(item)?);
        }
        Ok(items)
    }
}

impl<T: Storable> Storable for Option<T> {
    type Stored = Option<T::Stored>;

    fn stored(&self) -> Self::Stored {
        self.as_ref().map(T::stored)
    }

    fn restored(stored: Self::Stored) -> Self {
        stored.map(T::restored)
    }

    fn read(json: &Value) -> Result<Self, String> {
        if json.is_null() { Ok(None) } else { T::read(json).map(Some) }
    }
}

impl<A: Storable, B: Storable> Storable for (A, B) {
    type Stored = (A::Stored, B::Stored);

    fn stored(&self) -> Self::Stored {
        (self.0.stored(), self.1.stored())
    }

    fn restored((first, second): Self::Stored) -> Self {
        (A::restored(first), B::restored(second))
    }

    fn read(json: &Value) -> Result<Self, String> {
        match json.as_array().map(Vec::as_slice) {
            Some([first, second]) => Ok((A::read(first)?, B::read(second)?)),
            _ => Err("it is no pair".into()),
        }
    }
}
