//! Signatures, in minisign's format.

use std::{io::Cursor, path::Path};

use anyhow::{Context, Result};
use minisign::{PublicKey, SecretKey, SecretKeyBox, SignatureBox};
use serde::Deserialize;

use crate::{error::Refusal, host::disk};

/// A public key, as the last line of its file has it.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(pub String);

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let key = PublicKey::from_base64(text.split_whitespace().next_back().unwrap_or_default());
        key.map(|key| Self(key.to_base64()))
            .map_err(|_| "expected a minisign public key, the last line of its .pub file")
    }
}

/// Returns the key that signed `content`. Only a node that trusts no key takes what is not signed.
pub fn verify<'a>(keys: &'a [Key], content: &[u8], signature: Option<&str>) -> Result<Option<&'a Key>, Refusal> {
    let refuse = |why: &str| Refusal::Invalid(why.into());
    let signature = match (keys, signature) {
        ([], None) => return Ok(None),
        ([], Some(_)) => return Err(refuse("this node trusts no key; add the signer's to source.trusted_keys")),
        (_, None) => return Err(refuse("it is not signed, and this node has trusted keys")),
        (_, Some(text)) => SignatureBox::from_string(text).map_err(|_| refuse("its signature is damaged"))?,
    };
    let mut parsed = keys.iter().filter_map(|key| Some((key, PublicKey::from_base64(&key.0).ok()?)));
    let (key, public) = parsed
        .find(|(_, public)| public.keynum() == signature.keynum())
        .ok_or_else(|| refuse("it is signed with a key that is not in source.trusted_keys"))?;
    minisign::verify(&public, &signature, Cursor::new(content), true, false, false)
        .map(|()| Some(key))
        .map_err(|_| refuse("it was changed after it was signed"))
}

/// Asks for the key's password on the terminal, unless it has none or QUANTY_KEY_PASSWORD has it.
pub fn open_secret_key(path: &Path) -> Result<SecretKey> {
    let text = disk::read_text(path)?.with_context(|| format!("{} is missing", path.display()))?;
    let sealed = || SecretKeyBox::from(text.clone());
    let key = sealed().into_unencrypted_secret_key();
    key.or_else(|_| sealed().into_secret_key(std::env::var("QUANTY_KEY_PASSWORD").ok()))
        .with_context(|| format!("cannot open the minisign secret key {}", path.display()))
}

pub fn sign(key: &SecretKey, content: &[u8]) -> Result<String> {
    Ok(minisign::sign(None, key, content, None, Some("signed by quantyctl"))?.into_string())
}
