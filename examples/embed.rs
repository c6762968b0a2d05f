//! What `tenure embed resnet18 FOLDER -o STORE --budget 192MiB` does: `cargo run --example embed -- FOLDER STORE`.

use tenure::data::store::FeatureStore;
use tenure::monitor::Stderr;
use tenure::{Bytes, Choices, Embedding};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, folder, store] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a folder of photos, and a folder for their features".into());
    };
    let choices = Choices::default().budget(Bytes::mib(192)).monitor(Stderr);
    let done = Embedding::new("resnet18", folder, store).run(&choices)?;
    println!("{} embedded, {} done earlier, {} failed", done.embedded, done.skipped, done.failed.len());

    let features = FeatureStore::open(store)?;
    for name in features.names() {
        println!("{name}: {}", features.get(name)?.ok_or("the store has lost a row")?.ty());
    }
    Ok(())
}
