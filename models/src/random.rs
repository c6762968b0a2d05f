use tenure_core::{Array, Init, OwnWeights, Parameter, WeightError, Weights};

/// Weights as a model starts training with. Each depends only on the seed and its own name.
#[derive(Clone, Copy, Debug, Default)]
pub struct RandomWeights {
    pub seed: u64,
}

impl Weights for RandomWeights {
    fn get(&self, parameter: &Parameter) -> Result<Array, WeightError> {
        let Init::Uniform(bound) = parameter.init else { return OwnWeights.get(parameter) };
        let mix = |seed: u64, byte: u8| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..);
        let mut random = fastrand::Rng::with_seed(parameter.name.bytes().fold(mix(self.seed, 0), mix));
        let values = (0..parameter.ty.elements()).map(|_| bound * (2.0 * random.f32() - 1.0));
        Array::new(&*parameter.ty.shape, values.collect())
            .map_err(|error| WeightError::Unreadable { origin: parameter.name.clone(), cause: error.to_string() })
    }
}
