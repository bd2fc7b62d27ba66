//! Gives each parser damaged versions of good input. None may panic, and what one accepts must hold up.
//!
//! The damage is drawn from a seed. `QUANTY_FUZZ_CASES` says how many cases each parser gets.

use std::{fs, path::Path};

use fastrand::Rng;
use quanty_api::{Change, FileFormat, ImageName, Origin, Table, Version};

use crate::{
    host::{archive, disk, download::Link, kubeconfig, process},
    inspect::FileFacts,
    ota::{bundle::Head, pack::url_of, timing},
    plan::{self, merge, preview::preview, unit_file},
    settings::Settings,
    store::manifest,
};

/// What means something to one parser or another.
const TOKENS: &str = "\n|\r\n|\r|\0|é|𝄞|İ|\u{feff}|\"|'|\\|\\u0000|\\n|%|$|${|..|/|//|:|://|@|=|#|- |[|]|{|}|,|.|-|+|0|-1|&a |*a|!|\
    18446744073709551615|9223372036854775807|4294967296|65535|1e999|99999999999y|token|null|: |  ";

fn damage(samples: &[&[u8]], random: &mut Rng) -> Vec<u8> {
    let mut bytes = random.choice(samples).unwrap().to_vec();
    for _ in 0..=random.u32(..16).isqrt() {
        let at = random.usize(..=bytes.len());
        let (end, other) = (bytes.len().min(at + random.usize(..12)), *random.choice(samples).unwrap());
        let token = random.choice(TOKENS.split('|').collect::<Vec<_>>()).unwrap().as_bytes();
        let (gone, new) = match random.u8(..7) {
            0 => (at..end, Vec::new()),
            1 => (at..end, (at..end).map(|_| random.u8(..)).collect()),
            2 => (at..at, other[random.usize(..other.len())..].iter().take(random.usize(..80)).copied().collect()),
            3 => (at..at, token.repeat(random.usize(..300))),
            // The length stays, and so do the places of an archive's fields.
            4 => (at..bytes.len().min(at + token.len()), token.into()),
            _ => (at..at, token.into()),
        };
        bytes.splice(gone, new);
    }
    bytes
}

/// `parse` says whether it accepted the input. A run in which nothing got through has tried only the first check.
fn fuzz(samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8], &Path) -> bool) {
    let cases = std::env::var("QUANTY_FUZZ_CASES").map_or(2000, |cases| cases.parse().unwrap());
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let (file, mut accepted) = (dir.path().join("config.toml"), 0);
    for seed in 0..cases {
        let input = damage(&samples, &mut Rng::with_seed(seed));
        fs::write(&file, &input).unwrap();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&input, &file)));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("case {seed}: {:?}", String::from_utf8_lossy(&input))));
    }
    assert!(accepted > cases / 200, "only {accepted} were accepted");
}

fn examples(page: &'static str) -> Vec<&'static str> {
    page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

#[test]
fn changes_and_their_plans() {
    let mut samples: Vec<String> = examples(include_str!("../../docs/change.md")).into_iter().map(Into::into).collect();
    let as_json = |text: &String| serde_json::to_string(&Change::parse(text.as_bytes()).unwrap()).unwrap();
    samples.extend(samples.iter().map(as_json).collect::<Vec<_>>());
    let (mut facts, path, text) = (plan::tests::control_plane(), "/etc/containerd/config.toml", "a = 1 # one\n");
    facts.named.files.insert(path.into(), FileFacts { text: Some(text.into()), ..FileFacts::default() });
    fuzz(&samples, |input, _| {
        let Ok(change) = Change::parse(input) else { return false };
        let stored: Change = serde_json::from_slice(&serde_json::to_vec(&change).unwrap()).unwrap();
        assert_eq!((stored.digest(), &stored), (change.digest(), &change));
        if let Ok(plan) = plan::plan(&facts, &change) {
            let stored: plan::Plan = serde_json::from_slice(&serde_json::to_vec(&plan).unwrap()).unwrap();
            assert_eq!((&stored.apply, &stored.undo), (&plan.apply, &plan.undo));
            preview(&change, &plan, &[(path.into(), text.into())].into());
        }
        true
    });
}

#[test]
fn files_to_merge_and_to_show() {
    let samples = [
        "# top\ntoken = 'a'\n[debug]\nlevel = \"info\" # why\nlist = [1, { a = 2 }]\n",
        "# top\ndebug: &d\n  level: info\n  token: |\n    a\nother: *d\nlist:\n- name: password\n  value: [1, 2]\n",
        "{\n  \"debug\": {\"level\": \"http://me:pw@host\"},\r\n  \"list\": [1, null]\n}\n",
    ];
    let patch: Table = toml::from_str("debug = { level = 'no', new.deep = [1.5] }").unwrap();
    fuzz(&samples, |input, _| {
        let text = String::from_utf8_lossy(input);
        let change = plan::tests::change("[[file]]\npath = '/a'\ncontent = 'a'");
        preview(
            &change,
            &plan::plan(&plan::tests::facts(), &change).unwrap(),
            &[("/a".into(), text.to_string())].into(),
        );
        [FileFormat::Toml, FileFormat::Yaml, FileFormat::Json].into_iter().any(|format| {
            let edited = merge::edit(&text, format, &patch);
            edited.inspect(|edited| assert_eq!(merge::edit(edited, format, &patch).unwrap(), *edited)).is_ok()
        })
    });
}

#[test]
fn settings() {
    fuzz(&examples(include_str!("../../docs/ota.md")), |_, file| {
        let waits_for = |settings| timing::waits_for(&settings, Origin::Channel, "2026-03-29T01:00Z".parse().unwrap());
        Settings::load(disk::parent(file)).map(waits_for).is_ok()
    });
}

#[test]
fn kubeconfigs_and_manifests() {
    let samples = [
        "current-context: a\ncontexts: [{name: a, context: {cluster: a, user: a}}]\nusers:\n- name: a\n  user: {token: b}\n\
        clusters:\n- name: a\n  cluster: {server: 'https://a/', certificate-authority-data: YQ==}\n\
        command:\n  - --data-dir=/var/lib/etcd\n  - \"--etcd-servers=a\"\n",
    ];
    fuzz(&samples, |input, file| {
        let text = String::from_utf8_lossy(input);
        let store = crate::host::etcd::Endpoint { url: "b".into(), credentials: None };
        manifest::with_data_dir(
            &manifest::with_flag(&manifest::with_store(&text, &store), "--a"),
            "/var/lib/etcd",
            "/b",
        );
        kubeconfig::load(file).is_ok()
    });
}

#[test]
fn words() {
    fuzz(&["v1.34.3+k3s1", "1.35.0-rc.1", "example.org:5/a/b:1@sha256:ab", "--a_b=c --d e"], |input, _| {
        let text = String::from_utf8_lossy(input);
        assert!(!unit_file::word(&text).contains(['\n', '\r', '\0']));
        process::flag_values(&plan::words(&text.split(' ').collect::<Vec<_>>()), "a-b");
        let version = text.parse::<Version>().inspect(|it| assert_eq!(it.to_string().parse().as_ref(), Ok(it)));
        let image = text.parse::<ImageName>().inspect(|it| assert_eq!(it.parse().as_ref(), Ok(it)));
        version.is_ok() || image.is_ok()
    });
}

/// The damage is done to a list of entries, since an archive's own checksums would stop nearly all of it.
#[test]
fn archives() {
    fuzz(
        &["0 bin/a\n2 bin/b a\n2 lib ../x\n0 lib/c\n", "5 d\n2 d/e ..\n1 d/f g\n0 g\n2 h d/e\n0 h/i\n"],
        |input, file| {
            let mut archive = tar::Builder::new(Vec::new());
            for line in input.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
                let (mut header, mut words) = (tar::Header::new_gnu(), line.split(|byte| *byte == b' ').skip(1));
                let old = header.as_old_mut();
                for field in [&mut old.name, &mut old.linkname] {
                    field.iter_mut().zip(words.next().unwrap_or_default()).for_each(|(to, from)| *to = *from);
                }
                header.set_entry_type(tar::EntryType::new(line[0]));
                header.set_mode(0o755);
                header.set_size(0);
                header.set_cksum();
                archive.append(&header, &[][..]).unwrap();
            }
            fs::write(file, archive.into_inner().unwrap()).unwrap();
            let (is_accepted, into) = (archive::survey(file).is_ok(), file.with_file_name("a").join("into"));
            if is_accepted {
                fs::create_dir_all(&into).unwrap();
                let _ = archive::unpack(file, &into);
                let beside = |path: &Path| disk::list(disk::parent(path)).unwrap().len();
                assert_eq!((beside(&into), beside(file)), (1, 2));
                fs::remove_dir_all(disk::parent(&into)).unwrap();
            }
            is_accepted
        },
    );
}

#[test]
fn bundles() {
    let piece = serde_json::json!({ "base": null, "sha256": "ab".repeat(32), "bytes": 1 });
    let file = serde_json::json!({ "label": "a", "sha256": "cd".repeat(32), "bytes": 1, "pieces": [piece] });
    let change = plan::tests::change("check = [{ command = ['true'] }]");
    let manifest = serde_json::json!({ "format": 1, "sequence": 1, "change": change, "releases": [], "files": [file] });
    let pack = |manifest: &[u8]| {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in [("manifest.json", manifest), ("piece.zst", b"a")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, content).unwrap();
        }
        archive.into_inner().unwrap()
    };
    let (runtime, source) = (crate::async_runtime().unwrap(), Default::default());
    let opens = |file: &Path| {
        let open = async { Head::fetch(Link(&source), &url_of(file)?).await?.verify(Link(&source)).await };
        let bundle = runtime.block_on(open);
        bundle
            .inspect(|it| it.manifest.files.iter().flat_map(|file| &file.pieces).for_each(|piece| _ = it.span(piece)))
            .is_ok()
    };
    fuzz(&[pack(manifest.to_string().as_bytes())], |_, file| opens(file));
    fuzz(&[format!("{manifest:#}")], |input, file| fs::write(file, pack(input)).is_ok() && opens(file));
}
