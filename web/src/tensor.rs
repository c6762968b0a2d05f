//! Arrays on their way between a page and the runtime.

use js_sys::{Object, Reflect, Uint8Array};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use tenure_core::{Array, DType, InputError, Manifest, Type};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// `tensors.js` makes one of what the page gives, and the reverse.
    pub type Tensor;
    #[wasm_bindgen(method, getter)]
    fn name(this: &Tensor) -> String;
    #[wasm_bindgen(method, getter)]
    fn dtype(this: &Tensor) -> String;
    #[wasm_bindgen(method, getter)]
    fn shape(this: &Tensor) -> Vec<usize>;
    #[wasm_bindgen(method, getter)]
    fn bytes(this: &Tensor) -> Vec<u8>;
}

impl Tensor {
    pub fn of(name: &str, array: &Array) -> Self {
        // Few browsers have arrays of halves, and no float is computed in more than 32 bits.
        let array = if array.dtype().is_float() { &array.cast(DType::F32) } else { array };
        let tensor = Object::new();
        let set = |key: &str, value: JsValue| _ = Reflect::set(&tensor, &key.into(), &value);
        set("name", name.into());
        set("dtype", array.dtype().to_string().into());
        set("shape", array.shape().iter().map(|&size| JsValue::from(size)).collect::<js_sys::Array>().into());
        set("bytes", Uint8Array::from(&array.to_le_bytes()[..]).into());
        tensor.unchecked_into()
    }

    pub fn into_input(self, manifest: &Manifest) -> Result<(String, Array), InputError> {
        let (name, dtype) = (self.name(), self.dtype().to_ascii_uppercase());
        let dtype = DType::deserialize(StrDeserializer::<Error>::new(&dtype)).expect("`tensors.js` names only these");
        let given = Array::from_le_bytes(Type::new(dtype, self.shape()), &self.bytes())
            .map_err(|cause| InputError::Value { name: name.clone(), cause })?;
        let wanted = manifest.plans.iter().find_map(|plan| plan.input_type(&name)).map_or(dtype, |ty| ty.dtype);
        if dtype.is_float() || wanted.is_float() {
            return Ok((name, given));
        }
        // JavaScript has no array of booleans, and 64-bit integers are awkward, so any integers do that fit.
        match given.as_ints().into_iter().flatten().find(|&&value| wanted.wrap(value) != value) {
            Some(&value) => {
                let cause = tenure_core::ArrayError::Range { value: value.into(), holder: wanted.to_string() };
                Err(InputError::Value { name, cause })
            }
            None => Ok((name, given.cast(wanted))),
        }
    }
}
