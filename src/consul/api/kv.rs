//! The KV store, through which a fleet of shims is seen and paused.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::consul::client::{Call, parse};
use crate::consul::{Client, Error, Verdict, escape};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct KvEntry {
    pub key: String,
    pub modify_index: u64,
    value: Option<String>,
}

impl KvEntry {
    pub fn value(&self) -> Vec<u8> {
        BASE64_STANDARD
            .decode(self.value.as_deref().unwrap_or_default())
            .unwrap_or_default()
    }
}

fn call(method: Method, key: &str) -> Call {
    let segments: Vec<String> = key.split('/').map(escape::url).collect();
    Call::new(method, format!("/v1/kv/{}", segments.join("/")))
}

impl Client {
    pub async fn key(&self, key: &str) -> Result<Option<KvEntry>, Error> {
        Ok(self.read_keys(call(Method::GET, key)).await?.0.pop())
    }

    /// Waits for a change after `index`, and gives the index for the next call. With zero it does not wait.
    pub async fn key_after(
        &self,
        key: &str,
        index: u64,
        wait: Duration,
    ) -> Result<(Option<KvEntry>, u64), Error> {
        let index = index.to_string();
        let wait = format!("{}s", wait.as_secs());
        let call = call(Method::GET, key)
            .with("index", Some(&index))
            .with("wait", Some(&wait));
        let (mut entries, index) = self.read_keys(call).await?;
        Ok((entries.pop(), index))
    }

    /// It silently lacks what the token may not read.
    pub async fn keys_under(&self, prefix: &str) -> Result<Vec<KvEntry>, Error> {
        Ok(self
            .read_keys(call(Method::GET, prefix).with("recurse", Some("")))
            .await?
            .0)
    }

    pub async fn key_names_under(&self, prefix: &str) -> Result<Vec<String>, Error> {
        Ok(self
            .read_keys(call(Method::GET, prefix).with("keys", Some("")))
            .await?
            .0)
    }

    pub async fn put_key(&self, key: &str, value: String) -> Result<(), Error> {
        self.accepted(call(Method::PUT, key).text(value))
            .await
            .map(drop)
    }

    /// `false` if the key exists.
    pub async fn create_key(&self, key: &str, value: String) -> Result<bool, Error> {
        Ok(self
            .read(call(Method::PUT, key).with("cas", Some("0")).text(value))
            .await?
            .0)
    }

    /// `false` if it has changed since it was read.
    pub async fn delete_key(&self, entry: &KvEntry) -> Result<bool, Error> {
        let index = entry.modify_index.to_string();
        Ok(self
            .read(call(Method::DELETE, &entry.key).with("cas", Some(&index)))
            .await?
            .0)
    }

    async fn read_keys<T: DeserializeOwned + Send + 'static>(
        &self,
        call: Call,
    ) -> Result<(Vec<T>, u64), Error> {
        let reply = self.call(call).await?;
        let index = reply.0.headers().get("x-consul-index");
        // Only Consul's own 404 has an index, and so says that there is no such key.
        match index.and_then(|index| index.to_str().ok()?.parse().ok()) {
            Some(index) if reply.0.status() == StatusCode::NOT_FOUND => Ok((Vec::new(), index)),
            Some(index) if reply.verdict() == Verdict::Accepted => {
                Ok((parse(reply.0.into_body()).await?, index))
            }
            _ => Err(reply.into()),
        }
    }
}
