//! State of which a run writes some rows, and the kernels of a single token.

use tenure::interp::Interpreter;
use tenure::layers::{Linear, Through};
use tenure::plan::{Role, Space};
use tenure::{Array, Artifact, Backward, Bytes, DType, Executor, Graph, Init, Options, Target};

use crate::common::*;

const ROWS: usize = 600;

/// Writes up to five rows that end at `filled`, and adds up all so far.
fn appending(dtype: DType) -> Graph {
    trace(|t| {
        let count = t.dim("count", 1..=5);
        let (x, filled) = (t.input("x", vec![2.into(), count.clone(), 4.into()]), t.length("filled", 1..=ROWS));
        let all = t.cache("cache", dtype, [2, ROWS, 4]).write_rows(1, &filled - &count, x);
        all.narrow(1, 0, filled).cast(DType::F32).sum(&[1], false)
    })
}

fn append(executor: &mut Executor, value: f32, count: usize, filled: usize) -> Result<f32, tenure::Error> {
    executor.poison_arena()?;
    let inputs = [("x", floats(&[2, count, 4], &vec![value; 8 * count])), ("filled", floats(&[filled, 0], &[]))];
    Ok(executor.run(&inputs)?["y"].as_floats().unwrap()[5])
}

#[test]
fn a_cache_keeps_its_other_rows_and_can_be_reset() {
    for (dtype, target) in [DType::F32, DType::F16].into_iter().flat_map(|it| targets().map(|target| (it, target))) {
        let (program, mut bytes) =
            (tenure::compile(&appending(dtype), &Options::default(), &target).unwrap(), Vec::new());
        let (plan, size) = (program.plan(), Bytes((2 * ROWS * 4 * dtype.size()) as u64));
        assert!(plan.bytes_of(Role::Cache) == size && plan.bytes_in(Space::Arena) * 3u64 < size * 2u64);
        Artifact::write(&mut bytes, &program, &WEIGHTS, &[]).unwrap();
        let artifact = Artifact::from_bytes(bytes).unwrap();
        assert_eq!(artifact.residents().len(), 0);

        let executor = &mut Executor::new(&artifact, device()).unwrap();
        let runs = [(1.0, 3, 3, 3.0), (2.0, 1, 4, 5.0), (4.0, 5, ROWS, 25.0), (8.0, 2, 3, 17.0), (0.0, 1, 9, 19.0)];
        runs.into_iter()
            .for_each(|(value, count, filled, sum)| assert_eq!(append(executor, value, count, filled).unwrap(), sum));
        assert_eq!(executor.read_state("cache").unwrap().as_floats().unwrap()[2..6], [1.0, 1.0, 8.0, 8.0]);
        assert!(append(executor, 1.0, 3, 2).is_err() && append(executor, 1.0, 1, ROWS + 1).is_err());
        executor.reset_caches().unwrap();
        assert_eq!(append(executor, 0.1, 1, ROWS).unwrap(), dtype.round(0.1));
        assert_eq!(append(executor, 1e5, 1, 1).is_err(), dtype == DType::F16);
    }
}

#[test]
fn a_cache_that_is_also_read_as_it_was_is_refused() {
    let graph = trace(|t| {
        let cache = t.cache("cache", DType::F32, [8, 4]);
        cache.write_rows(0, 1, t.input("x", [1, 4])) - cache
    });
    let refusal = tenure::compile(&graph, &Options::default(), &Target::portable()).err().unwrap();
    assert!(refusal.to_string().contains("may read only what `write_rows` gives"), "{refusal}");
}

#[test]
fn rows_copied_into_any_state_are_those_of_a_scatter() {
    for reads_the_old in [false, true] {
        let graph = |by_rows: bool| {
            trace(|t| {
                let (state, rows) = (t.state("state", [3, 7, 5], Init::Uniform(1.0)), t.input("rows", [3, 6, 5]));
                // Some are negative, and some come twice.
                let positions = (t.input("positions", [6]) * 6.9).cast(DType::I32);
                let places = positions.reshape([6, 1]).broadcast_to([3, 6, 5]);
                let new =
                    if by_rows { state.index_copy(1, positions, rows) } else { state.scatter(1, places, rows, None) };
                t.commit(state, new);
                if reads_the_old { new * state } else { new }
            })
        };
        let graph = [graph(true), graph(false)];
        let runs = [0, 1, 2].map(|seed| random_inputs(&graph[0], seed));
        let [mut by_rows, mut scatter] = [0, 1].map(|at| Interpreter::new(&graph[at], &WEIGHTS));
        runs.iter().for_each(|inputs| assert_eq!(by_rows.run(inputs).unwrap(), scatter.run(inputs).unwrap()));
        targets().iter().for_each(|target| assert_agrees_on(&graph[0], &Options::default(), target, &runs));
    }
}

#[test]
fn rows_that_are_overwritten_get_no_gradient() {
    let graph = trace(|t| {
        let (state, positions) = (t.state("state", [4, 2], Init::Fill(0.0)), t.ints([3, 1, 3]));
        let factors = t.constant(floats(&[4, 1], &[1.0, 2.0, 3.0, 4.0]));
        (state.index_copy(0, positions, t.input("rows", [3, 2])) * factors).total()
    });
    let graph = graph.backward(&Backward::default().wrt(["rows"])).unwrap();
    let got = run(&mut load(&graph, &Options::default(), device().target()), &random_inputs(&graph, 0));
    assert_eq!(got[1], floats(&[3, 2], &[0.0, 0.0, 2.0, 2.0, 4.0, 4.0]));
}

#[test]
fn the_greatest_few_are_the_first_of_all_in_order() {
    for length in [3, 200, 1030, 20_001] {
        let graph = trace(|t| t.input("x", [length]).greatest_few(8));
        let mut executor = load(&graph, &Options::default(), device().target());
        // With ties, and with all the greatest at the end.
        let (random, rising) = (random_inputs(&graph, 0).remove(0), Vec::from_iter((0..length).map(|at| at as f32)));
        let tied = Vec::from_iter(random.as_floats().unwrap().iter().map(|it| (it * 50.0).round() - 60.0));
        for values in [random.as_floats().unwrap(), &tied, &rising, &vec![f32::NEG_INFINITY; length]] {
            let mut order = Vec::from_iter(0..length as i64);
            order.sort_by(|&a, &b| values[b as usize].total_cmp(&values[a as usize]));
            let got = run(&mut executor, &[Array::new([length], values.to_vec()).unwrap()]);
            assert_eq!(got[0].as_ints().unwrap(), &order[..length.min(8)]);
        }
    }
}

#[test]
fn on_a_gpu_a_thin_product_computes_the_norm_or_softmax_before_it() {
    type Before = for<'t> fn(tenure::Tensor<'t>) -> tenure::Tensor<'t>;
    let befores: [Before; 3] = [|x| x.standardize(&[-1], 1e-3), |x| x.softmax(-1), |x| x.silu() * x];
    for (before, (rows, depth)) in
        befores.into_iter().flat_map(|it| [(1, 96), (3, 70), (2, 1000)].map(|size| (it, size)))
    {
        let graph = trace(|t| before(t.input("x", [rows, depth])).through("fc", Linear::new(36)));
        assert_eq!(plan_for(&graph, &Target::portable()).dispatch_count(), 1);
        for holds in [false, true] {
            let mut options = Options::default();
            options.holds_weights_as_given = holds;
            targets().iter().for_each(|target| assert_agrees_on(&graph, &options, target, &[random_inputs(&graph, 0)]));
        }
    }
}

#[test]
fn a_product_of_the_start_of_a_row_leaves_its_softmax_whole() {
    let graph = trace(|t| {
        let (x, length) = (t.input("x", [1, 64]), t.dim("length", 1..=64));
        x.softmax(-1).narrow(1, 0, &length).matmul(t.input("w", vec![length, 36.into()]))
    });
    let runs = [64, 5, 40].map(|length| random_inputs(&graph.at_sizes(&[length]).unwrap(), 0));
    assert_agrees_on(&graph, &Options::default(), &Target::portable(), &runs);
}

#[test]
fn an_update_that_two_slots_are_given_keeps_the_rows_of_its_own() {
    for is_own_first in [false, true] {
        assert_agrees(&trace(|t| {
            let [own, other] = ["own", "other"].map(|name| t.state(name, [6, 4], Init::Uniform(1.0)));
            let new = own.index_copy(0, (t.input("at", [1]) * 5.0).cast(DType::I32), t.input("rows", [1, 4]));
            let slots = if is_own_first { [own, other] } else { [other, own] };
            slots.into_iter().for_each(|slot| t.commit(slot, new));
            new + other
        }));
    }
}
