//! The library's jobs, as a Rust program uses them.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tenure::data::Resize;
use tenure::data::store::FeatureStore;
use tenure::jobs::Planning;
use tenure::monitor::{Monitor, Notice};
use tenure::{
    Backward, Batch, Bytes, Cause, Choices, CompileError, Embedding, Explain, Loss, Optimizer, PlainWords, Remedy,
    Setting, Trainer,
};

use crate::cli::{command, json_of};

const MODEL: &str = "tests/data/tiny/model.onnx";
const DATA: &str = "tests/data/tiny/data.npz";

#[derive(Clone, Default)]
struct Log {
    lines: Arc<Mutex<Vec<String>>>,
    stop: Arc<AtomicBool>,
}

impl Monitor for Log {
    fn notice(&self, notice: Notice) {
        self.lines.lock().unwrap().push(notice.worded(&PlainWords));
    }

    fn stop_flag(&self) -> std::io::Result<Arc<AtomicBool>> {
        Ok(self.stop.clone())
    }
}

#[test]
fn a_trainer_resumes_what_the_command_began() {
    let (whole, parted, log) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), Log::default());
    let train = |steps: usize| {
        command(&format!("train {MODEL} --data {DATA} --batch 4 --optimizer sgd --lr 0.1 --steps {steps} -o"))
    };
    let expected: Vec<f32> = serde_json::from_value(json_of(train(5).arg(whole.path()))["losses"].clone()).unwrap();
    json_of(train(2).arg(parted.path()));

    let mut trainer = Trainer::new(MODEL, DATA, parted.path());
    trainer.gradients = Backward::default().optimizer(Optimizer::Sgd { momentum: 0.0, weight_decay: 0.0 }).into();
    (trainer.gradients.learning_rate, trainer.batch, trainer.steps) = (0.1, Some(Batch::Fixed(4)), Some(5));
    let refused = trainer.run(&Choices::default()).unwrap_err();
    assert!(matches!(refused.cause(), Cause::Occupied));
    assert!(refused.diagnosis().remedies.contains(&Remedy::Change(Setting::Destination)));

    trainer.resumes = true;
    assert_eq!(trainer.run(&Choices::default().monitor(log.clone())).unwrap().history.losses, expected);
    assert!(log.lines.lock().unwrap().iter().any(|line| line.contains("2 of 5 steps are done")));
}

#[test]
fn settings_that_only_a_program_can_give_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let changes: [fn(&mut Trainer); 3] = [
        |it| it.batch = Some(Batch::Fixed(0)),
        |it| it.eval_every = Some(0),
        |it| it.gradients = Backward::default().loss(Loss::Output).into(),
    ];
    for change in changes {
        let mut trainer = Trainer::new(MODEL, DATA, folder.path());
        change(&mut trainer);
        assert!(matches!(trainer.run(&Choices::default()).unwrap_err().cause(), Cause::Settings));
    }
}

#[test]
fn an_embedding_stops_when_it_is_told_to_and_then_gives_the_commands_vectors() {
    let (folder, log) = (tempfile::tempdir().unwrap(), Log::default());
    let [own, commands] = ["own", "commands"].map(|name| folder.path().join(name));
    json_of(command(&format!("embed {MODEL} photos --resize 4x4 --mean 0.5 --std 0.25 -o")).arg(&commands));

    let mut job = Embedding::new(MODEL, "photos", &own);
    (job.photos.resize, job.photos.mean, job.photos.std) =
        (Some(Resize::Exact([4, 4])), Some([0.5; 3]), Some([0.25; 3]));
    log.stop.store(true, std::sync::atomic::Ordering::Relaxed);
    let stopped = job.run(&Choices::default().monitor(log)).unwrap_err();
    assert!(matches!(stopped.failure.cause(), Cause::Interrupted) && stopped.done.unwrap().embedded == 0);

    assert_eq!(job.run(&Choices::default()).unwrap().embedded, 2);
    let [got, expected] =
        [own, commands].map(|store| FeatureStore::open(store).unwrap().get("cat.jpg").unwrap().unwrap());
    assert_eq!(got, expected);
}

#[test]
fn a_remedy_can_be_followed_without_reading_the_message() {
    let mut job = Planning::new("inception-regressor");
    job.sizes.batch = Some(Batch::Fixed(4));
    let refused = job.run(&Choices::default().budget(Bytes::kib(1))).unwrap_err();
    assert!(
        matches!(refused.cause(), Cause::Compile(CompileError::OverBudget(_))) && !refused.to_string().contains("--")
    );
    let Remedy::Set(Setting::Budget, enough) = &refused.diagnosis().remedies[0] else { panic!("{refused}") };
    let enough: Bytes = enough.parse().unwrap();
    assert!(job.run(&Choices::default().budget(enough)).unwrap().plan().total_bytes() <= enough);
}
