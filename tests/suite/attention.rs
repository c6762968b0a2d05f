//! Attention in one kernel on GPUs, forward and backward.

use tenure::interp::Interpreter;
use tenure::plan::Role;
use tenure::{Array, Backward, Bytes, DType, Graph, Loss, Mode, Options, Plan, Target, Tensor, Tracer};

use crate::common::*;

/// Heads, queries, keys, and the widths of keys and values.
type Sizes = [usize; 5];
type Weights = for<'t> fn(Tensor<'t>) -> Tensor<'t>;

fn attention([heads, queries, keys, depth, width]: Sizes, weights: Weights) -> Graph {
    let tracer = Tracer::with_mode(Mode::TRAINING);
    let (q, k) = (tracer.input("q", [heads, queries, depth]), tracer.input("k", [heads, keys, depth]));
    tracer.output("y", weights((q * 0.7).matmul(k.transpose(1, 2))).matmul(tracer.input("v", [heads, keys, width])));
    tracer.finish().unwrap()
}

fn with_gradients(graph: Graph) -> Graph {
    graph.backward(&Backward::default().loss(Loss::Mse).wrt(["q", "k", "v"])).unwrap()
}

fn causal(scores: Tensor<'_>) -> Tensor<'_> {
    scores.coordinates(2).less_equal(scores.coordinates(1).detach()).select(scores, f32::NEG_INFINITY).softmax(-1)
}

/// As PyTorch's own does, it gives zeros for a row whose keys are all masked.
fn safe_softmax(scores: Tensor<'_>) -> Tensor<'_> {
    let greatest = scores.softmax_shift(&[-1]);
    let powers = (scores - greatest.greater(f32::NEG_INFINITY).select(greatest, 0.0)).exp();
    let sum = powers.sum(&[-1], true);
    powers / (!sum.equal(0.0)).select(sum, 1.0)
}

fn kernels(plan: &Plan) -> usize {
    dispatches_with(plan, "fn by_key0")
}

#[track_caller]
fn assert_fused(graph: &Graph, count: usize, target: &Target) {
    assert_eq!(kernels(&plan_for(graph, target)), count);
    assert_agrees_on(graph, &Options::default(), target, &[random_inputs(graph, 0), random_inputs(graph, 1)]);
}

#[test]
fn ragged_sizes_take_one_kernel() {
    for sizes in [[1, 8, 8, 1, 1], [3, 37, 131, 19, 70], [2, 9, 64, 64, 133], [130, 33, 9, 4, 4], [90, 37, 65, 4, 3]] {
        let graph = attention(sizes, |scores| scores.softmax(-1));
        assert_eq!(plan_for(&graph, &Target::portable()).dispatch_count(), 1);
        assert_fused(&graph, 1, &Target::portable());
    }
}

#[test]
fn gradients_take_four_more_and_keep_no_scores() {
    for (sizes, weights) in [([2, 70, 67, 12, 9], causal as Weights), ([1, 13, 130, 70, 8], safe_softmax)] {
        assert_fused(&with_gradients(attention(sizes, weights)), 5, &Target::portable());
    }
    let graph = with_gradients(attention([8, 8192, 8192, 64, 64], causal));
    let plan = plan_for(&graph, &Target::portable());
    assert!(kernels(&plan) == 5 && plan.lower_bound < Bytes::mib(160) && plan.bytes_of(Role::Saved) < Bytes::mib(64));
    assert_eq!(plan.flops(), graph.flops());
}

#[test]
fn blocks_that_positions_mask_whole_are_skipped() {
    let ahead: Weights = |scores| {
        let is_behind = scores.coordinates(2).less(scores.coordinates(1).detach() - scores.tracer().size(5));
        safe_softmax(is_behind.select(scores.full_like(f32::NEG_INFINITY), scores))
    };
    for (sizes, weights) in [([1, 200, 150, 4, 4], causal as Weights), ([1, 160, 140, 4, 4], ahead)] {
        let graph = with_gradients(attention(sizes, weights));
        assert_eq!(dispatches_with(&plan_for(&graph, &Target::portable()), "let corners"), 5);
        assert_fused(&graph, 5, &Target::portable());
    }
}

#[test]
fn dropout_is_drawn_again_for_the_gradients() {
    let graph = with_gradients(attention([2, 20, 70, 8, 8], |scores| scores.softmax(-1).dropout(0.25)));
    assert_fused(&graph, 5, &Target::portable().with(|it| it.max_bindings = 10));
    // With too few bindings, the other kernels take over.
    assert_fused(&graph, 0, &Target::portable().with(|it| it.max_bindings = 4));
}

#[test]
fn heads_share_their_keys_and_values() {
    let graph = trace(|t| {
        let shared = |name| t.input(name, [2, 2, 1, 40, 8]).broadcast_to([2, 2, 3, 40, 8]).reshape([2, 6, 40, 8]);
        let q = t.input("q", [2, 40, 6, 8]).transpose(1, 2);
        q.matmul(shared("k").transpose(2, 3)).softmax(-1).matmul(shared("v")).transpose(1, 2).flatten(2)
    });
    assert_fused(&with_gradients(graph), 5, &Target::portable());
}

#[test]
fn masked_keys_and_rows_and_huge_scores() {
    let (queries, keys) = (8, 200);
    let bias = |at: usize| match (at / keys, at % keys) {
        (0, _) | (1, ..130) | (2, 3..) => f32::NEG_INFINITY,
        (3, _) => f32::MIN,
        (4, key) => 10.0 * key as f32,
        (5, key) => -10.0 * key as f32,
        (6, 150) => f32::NAN,
        _ => 0.0,
    };
    let plain: Weights = |scores| (scores + scores.tracer().input("bias", [8, 200])).softmax(-1);
    let safe: Weights = |scores| safe_softmax(scores + scores.tracer().input("bias", [8, 200]));
    let zeroed: Weights = |scores| {
        let bias = scores.tracer().input("bias", [8, 200]);
        bias.greater(f32::NEG_INFINITY).select((scores + bias).softmax(-1), 0.0)
    };
    let dropped: Weights = |scores| (scores + scores.tracer().input("bias", [8, 200])).softmax(-1).dropout(0.5);
    for weights in [plain, safe, zeroed, dropped] {
        let graph = attention([2, queries, keys, 4, 4], weights);
        let mut inputs = random_inputs(&graph, 0);
        inputs[2] = Array::new([queries, keys], (0..queries * keys).map(bias).collect()).unwrap();
        let mut executor = load(&graph, &Options::default(), &Target::portable());
        assert_eq!(kernels(executor.plan()), 1);
        // Scores of 2,000 are rounded to 1e-4.
        assert_close(
            &run(&mut executor, &inputs)[0],
            &Interpreter::new(&graph, &WEIGHTS).run(&inputs).unwrap()[0],
            1e-3,
        );
    }
}

#[test]
fn lengths_that_vary() {
    let graph = trace(|t| {
        let (batch, queries, keys) = (t.dim("batch", 1..=3), t.dim("queries", 1..=40), t.dim("keys", 1..=150));
        let input = |name, length: &tenure::Size| t.input(name, vec![batch.clone(), length.clone(), 8.into()]);
        safe_softmax(input("q", &queries).matmul(input("k", &keys).transpose(1, 2))).matmul(input("v", &keys))
    });
    let graph = with_gradients(graph);
    assert_eq!(kernels(&plan_for(&graph, &Target::portable())), 5);
    let points = [[3, 40, 150], [1, 1, 2], [2, 17, 64], [3, 9, 65]];
    let runs = points.map(|dims| random_inputs(&graph.at_sizes(&dims).unwrap(), 0));
    assert_agrees_on(&graph, &Options::default(), &Target::portable(), &runs);
}

#[test]
fn what_only_resembles_a_softmax_is_left_to_other_kernels() {
    let others: [Weights; 6] = [
        |scores| scores.softmax(-1) + 1.0,
        |scores| scores.softmax(-1).sqrt(),
        |scores| scores.softmax(-2),
        |scores| (scores + scores.transpose(1, 2)).softmax(-1),
        |scores| scores.softmax(-1).cast(DType::F16).cast(DType::F32),
        |scores| {
            scores.tracer().output("weights", scores.softmax(-1));
            scores.softmax(-1)
        },
    ];
    for weights in others {
        let graph = attention([1, 70, 70, 4, 4], weights);
        assert_eq!(kernels(&plan_for(&graph, &Target::portable())), 0);
    }
    assert_agrees_when_portable(&attention([1, 70, 70, 4, 4], others[3]));
}
