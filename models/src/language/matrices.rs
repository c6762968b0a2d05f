//! A decoder's weights, in the types that its files have.

use tenure_core::{DType, Init, Kind, Parameter, Type, WeightError, Weights};
use tenure_graph::{Graph, Tensor, Tracer};

use super::Decoder;

impl Decoder<'_> {
    /// The results of these layers, each with its count of them, side by side from one product.
    pub(super) fn linear<'t>(&self, x: Tensor<'t>, layers: &[(&str, usize)], has_bias: bool) -> Tensor<'t> {
        let joined = |kind: &str, columns: &[usize]| {
            let part = |&(layer, rows): &(&str, usize)| {
                self.weight(x.tracer(), &format!("{layer}.{kind}"), &[&[rows], columns].concat(), false)
            };
            x.tracer().concat(&Vec::from_iter(layers.iter().map(part)), 0)
        };
        let (matrix, bias) = (joined("weight", &[x.dim(-1)]), has_bias.then(|| joined("bias", &[])));
        x.tracer().layer(&Vec::from_iter(layers.iter().map(|layer| layer.0)).join("+"), || {
            let y = self.product(x, matrix);
            bias.map_or(y, |bias| y + bias)
        })
    }

    /// A row for each id. Its columns keep their sizes, since the scores depend the most on the large ones.
    pub(super) fn table<'t>(&self, tracer: &'t Tracer, gives_scores: bool) -> Tensor<'t> {
        self.weight(tracer, "weight", &[self.config.vocabulary, self.config.width], gives_scores)
    }

    /// A file may have the layer of the scores although its config ties that. It then counts, unless it is a copy.
    pub(super) fn is_tied(&self) -> bool {
        let Some(file) = self.checkpoint.filter(|file| file.shape("lm_head.weight").is_some()) else {
            return self.config.is_tied;
        };
        let bytes = |name: &str| {
            let ty = Type::new(file.dtype(name)?, file.shape(name)?);
            file.lend(&Parameter::new(name, ty, Init::Fill(0.0), Kind::Trainable))
        };
        let both = bytes("lm_head.weight").zip(bytes("model.embed_tokens.weight"));
        self.config.is_tied && both.is_some_and(|(own, table)| own.in_words() == table.in_words())
    }

    /// Refuses a file with tensors that `graph` has no place for.
    pub fn check_uses_all(&self, graph: &Graph) -> Result<(), WeightError> {
        let Some(file) = self.checkpoint else { return Ok(()) };
        // Older files hold the speeds of rotation, which the config gives.
        let copies = file.names().filter(|name| name.ends_with("rotary_emb.inv_freq") || *name == "lm_head.weight");
        file.check_all_among(graph.parameters().iter().map(|it| &*it.name).chain(copies))
    }

    pub(super) fn weight<'t>(&self, tracer: &'t Tracer, name: &str, shape: &[usize], is_sensitive: bool) -> Tensor<'t> {
        let name = tracer.path(name);
        let stored = self.checkpoint.and_then(|it| it.dtype(&name)).filter(|dtype| dtype.is_float());
        let ty = Type::new(stored.unwrap_or(self.config.dtype), shape);
        let init = if shape.len() == 1 { Init::Fill(1.0) } else { Init::Uniform(0.05) };
        tracer
            .declare(Parameter { is_sensitive, ..Parameter::new(name, ty, init, Kind::Trainable) }, false)
            .cast(DType::F32)
    }

    /// `matrix` has a row for each result. Neighbours in a row share a scale when they are packed, so that one large
    /// column would take the digits of the rest. So each column's size moves to `x`.
    fn product<'t>(&self, x: Tensor<'t>, matrix: Tensor<'t>) -> Tensor<'t> {
        if !self.is_packed {
            return x.matmul(matrix.transpose(0, 1));
        }
        let sizes = (matrix * matrix).mean(&[0], false).sqrt().maximum(1e-12);
        (x * sizes).matmul((matrix / sizes).transpose(0, 1))
    }
}
