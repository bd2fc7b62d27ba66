//! Builds the container image: three programs and the libraries that they need, in one layer.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    output,
    package::{VERSION, place},
    run,
};

/// The archive is both an OCI layout and what `docker load` takes.
pub fn build(target: &Path, programs: &[PathBuf], output_directory: &Path) -> Result<()> {
    let work = target.join("image");
    if work.exists() {
        fs::remove_dir_all(&work)?;
    }
    let (root, layout) = (work.join("root"), work.join("layout"));
    for program in programs {
        place(program, &root.join("usr/bin/"), 0o755)?;
        for library in
            output(Command::new("ldd").arg(program))?.split_whitespace().filter_map(|it| it.strip_prefix('/'))
        {
            place(Path::new("/").join(library), &root.join(library), 0o755)?;
        }
    }
    let pack = |directory: &Path, to: &Path| {
        let same_each_time =
            ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX"];
        let names = fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<Result<std::collections::BTreeSet<_>>>()?;
        run(Command::new("tar").args(same_each_time).arg("-C").arg(directory).arg("-cf").arg(to).args(names))
    };
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let draft = work.join("draft");
    // Moves the draft among the blobs, and returns its checksum and the fields that describe it.
    let keep = |kind: &str| -> Result<(String, String)> {
        let (sum, size) = (format!("{:.64}", output(Command::new("sha256sum").arg(&draft))?), draft.metadata()?.len());
        fs::rename(&draft, layout.join("blobs/sha256").join(&sum))?;
        let fields = format!(r#""mediaType":"application/vnd.oci.image.{kind}","digest":"sha256:{sum}","size":{size}"#);
        Ok((sum, fields))
    };
    pack(&root, &draft)?;
    let (layer, layer_fields) = keep("layer.v1.tar")?;
    let (architecture, name) =
        (if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }, format!("localhost/quanty:{VERSION}"));
    let settings = r#"{"Entrypoint":["/usr/bin/quanty-controller"],"User":"65534:65534"}"#;
    let layers = format!(r#"{{"type":"layers","diff_ids":["sha256:{layer}"]}}"#);
    fs::write(
        &draft,
        format!(r#"{{"architecture":"{architecture}","os":"linux","config":{settings},"rootfs":{layers}}}"#),
    )?;
    let (config, config_fields) = keep("config.v1+json")?;
    let own_type = r#""mediaType":"application/vnd.oci.image.manifest.v1+json""#;
    fs::write(
        &draft,
        format!(r#"{{"schemaVersion":2,{own_type},"config":{{{config_fields}}},"layers":[{{{layer_fields}}}]}}"#),
    )?;
    let (_, manifest) = keep("manifest.v1+json")?;
    let names = format!(r#""io.containerd.image.name":"{name}","org.opencontainers.image.ref.name":"{name}""#);
    for (file, text) in [
        ("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#.to_owned()),
        ("index.json", format!(r#"{{"schemaVersion":2,"manifests":[{{{manifest},"annotations":{{{names}}}}}]}}"#)),
        (
            "manifest.json",
            format!(
                r#"[{{"Config":"blobs/sha256/{config}","RepoTags":["{name}"],"Layers":["blobs/sha256/{layer}"]}}]"#
            ),
        ),
    ] {
        fs::write(layout.join(file), text)?;
    }

    pack(&layout, &output_directory.join(format!("quanty-image_{VERSION}_{architecture}.tar")))
}
