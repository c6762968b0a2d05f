//! A program's shaders as files, `PLAN-SHADER.wgsl`.

use std::path::{Path, PathBuf};

use super::results::{ResultKind, check_replaceable, holds};
use crate::Manifest;
use crate::data::write_atomically;
use crate::failure::Result;

const SHADER: ResultKind =
    ResultKind { description: "shader that Tenure wrote", is_one: |_, start| holds(start, "fn workgroup_number(") };

pub(super) struct ShaderFiles<'a>(Vec<(PathBuf, &'a String)>);

impl<'a> ShaderFiles<'a> {
    /// None without a folder. It fails where one would replace a file of another kind.
    pub fn new(manifest: &'a Manifest, folder: Option<&Path>) -> Result<Self> {
        let mut files = Vec::new();
        for (number, plan) in manifest.plans.iter().enumerate() {
            let file = |(shader, wgsl)| Some((folder?.join(format!("{number}-{shader}.wgsl")), wgsl));
            files.extend(plan.shaders.iter().enumerate().filter_map(file));
        }
        files.iter().try_for_each(|(path, _)| check_replaceable(path, SHADER, &[]))?;
        Ok(Self(files))
    }

    pub fn write(self) -> Result<()> {
        Ok(self
            .0
            .into_iter()
            .try_for_each(|(path, wgsl)| write_atomically(&path, |file| file.write_all(wgsl.as_bytes())))?)
    }
}
