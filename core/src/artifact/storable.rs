//! The means by which [`format`](super::format) pairs each type with its stored form.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A type that has a stored form.
pub(super) trait Storable {
    type Stored: Serialize + DeserializeOwned;

    fn stored(&self) -> Self::Stored;

    fn restored(stored: Self::Stored) -> Self;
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
}

impl<T: Storable> Storable for Option<T> {
    type Stored = Option<T::Stored>;

    fn stored(&self) -> Self::Stored {
        self.as_ref().map(T::stored)
    }

    fn restored(stored: Self::Stored) -> Self {
        stored.map(T::restored)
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
}
