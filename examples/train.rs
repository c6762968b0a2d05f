//! What `tenure train MODEL --data DATA -o FOLDER --optimizer sgd --momentum 0.9 --lr 0.01 --epochs 3 --resume` does:
//! `cargo run --example train -- MODEL DATA FOLDER`.

use tenure::monitor::Stderr;
use tenure::{Backward, Choices, Optimizer, Trainer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, data, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a model, its data, and a folder for the results".into());
    };
    let mut trainer = Trainer::new(model.as_str(), data, folder);
    trainer.gradients = Backward::default().optimizer(Optimizer::Sgd { momentum: 0.9, weight_decay: 0.0 }).into();
    trainer.gradients.learning_rate = 0.01;
    trainer.epochs = Some(3);
    trainer.resumes = true;

    let trained = trainer.run(&Choices::default().monitor(Stderr))?;
    println!("{} steps in {}: {}", trained.history.losses.len(), trained.planned, trained.history);
    Ok(())
}
