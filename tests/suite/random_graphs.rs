use proptest::prelude::*;
use tenure::{Bytes, Options, Tracer};

use crate::common::{assert_agrees_on, random_inputs, seeded, targets};
use crate::generator;

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn random_graphs_agree_with_the_interpreter(
        recipe in prop::collection::vec(any::<u64>(), 1..12),
        shape in any::<u64>(),
        extra_output in any::<prop::sample::Index>(),
        target in 0..3usize,
        has_tight_limits in any::<bool>(),
        reuse_memory in prop::bool::weighted(0.9),
    ) {
        let tracer = Tracer::new();
        let tensors = generator::tensors(tracer.input("x", generator::input_shape(shape)), &recipe);
        tracer.output("last", tensors[tensors.len() - 1]);
        tracer.output("other", *extra_output.get(&tensors));
        let graph = tracer.finish().unwrap();

        let mut target = targets()[target].clone();
        if has_tight_limits {
            target = target.with(|it| (it.max_bindings, it.max_buffer, it.max_workgroups_per_dimension) = (4, Bytes::mib(1), 64));
        }
        let mut options = Options::default();
        options.reuse_memory = reuse_memory;
        assert_agrees_on(&graph, &options, &target, &[random_inputs(&graph, shape)]);
    }
}
