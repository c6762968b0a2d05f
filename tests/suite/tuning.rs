//! `--tune`, its cache, and artifacts that keep its choices.

use std::path::Path;
use std::process::Command;

use tenure::Artifact;

#[test]
fn choices_go_into_the_cache_and_from_there_into_artifacts() {
    let folder = tempfile::tempdir().unwrap();
    let case = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tiny/model.onnx");
    let compile = || {
        let (mut command, out) = (Command::new(env!("CARGO_BIN_EXE_tenure")), folder.path().join("model.tenure"));
        command
            .args(["compile", "--tune", "--dim", "height=12", "--dim", "width=12", "-o"])
            .args([&out, &case])
            .env("XDG_CACHE_HOME", folder.path());
        let result = command.output().unwrap();
        assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
        Artifact::from_bytes(std::fs::read(out).unwrap()).unwrap().plan().clone()
    };
    let tuned = compile();
    let products = Vec::from_iter(tuned.dispatches().iter().filter_map(|it| it.0.product));
    assert!(
        !products.is_empty() && products.iter().all(|shape| tuned.target.tuning.tiles.iter().any(|it| it.0 == *shape))
    );

    // Other choices in the cache are taken as they are, so nothing was timed again.
    let cache = folder.path().join("tenure").read_dir().unwrap().next().unwrap().unwrap().path();
    let another = |&(shape, tile)| {
        (shape, tenure::tile_variants(&shape, &tuned.target).into_iter().find(|&it| it != tile).unwrap())
    };
    let others = Vec::from_iter(tuned.target.tuning.tiles.iter().map(another));
    std::fs::write(&cache, serde_json::to_vec(&others).unwrap()).unwrap();
    let cached = compile();
    assert!(cached.target.tuning.tiles == others && cached.shaders != tuned.shaders);

    std::fs::write(&cache, "[[{\"batch").unwrap();
    assert_eq!(compile().target.tuning.tiles.len(), others.len());
}
