//! `/_shim/restore`. A GET gives the plan, and a PUT restores one instance with the caller's token.
//! Either tells only of the instances that the token may read.

use std::collections::BTreeSet;
use std::time::Duration;

use http::StatusCode;
use http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::reports::{take_turn, work_aside};
use crate::consul::{Access, Question, Resource, token_of};
use crate::engine::Engine;
use crate::model::{Names, NodeKey};
use crate::proxy::access::Wanted;
use crate::proxy::peer::Peer;
use crate::proxy::respond::{JSON, Refusal, Response, respond};
use crate::rules::restore::occasion::Obstacle;
use crate::store::{Fingerprint, Sender};
use crate::triggers::commands::restore::{self, Chosen, Line};

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn plan(peer: &Peer, head: &Parts) -> Result<Response, Refusal> {
    let engine = peer.proxy.engine.clone();
    let _turn = take_turn(peer).await?;
    let selection = query_of(head)?;
    let mut plan = work_aside(peer, move || Ok(restore::plan(&engine, &selection))).await?;
    let names = Names {
        services: plan
            .instances
            .iter()
            .map(|line| line.service.clone())
            .collect(),
        nodes: plan
            .instances
            .iter()
            .map(|line| line.chosen.node.to_string())
            .collect(),
    };
    let readable = readable_among(&peer.proxy.engine, head, names).await?;
    plan.instances.retain(
        |Line {
             service, chosen, ..
         }| {
            readable.services.contains(service) && readable.nodes.contains(chosen.node.as_str())
        },
    );
    let json = work_aside(peer, move || Ok(serde_json::to_vec(&plan)?)).await?;
    Ok(respond(StatusCode::OK, JSON, json))
}

pub(super) async fn apply(peer: &Peer, head: &Parts) -> Result<Response, Refusal> {
    peer.check_access(Wanted::OtherWrite).await?;
    if peer.had_gone {
        return Err(Refusal::TooLate);
    }
    let engine = &peer.proxy.engine;
    let chosen = query_of::<Chosen>(head)?;
    let token = token_of(head);
    let key = chosen.key(engine);
    let service = engine.read(|tables| Some(tables.definitions.get(&key)?.instance.name.clone()));
    let names = Names {
        services: [service.unwrap_or_default()].into(),
        nodes: [chosen.node.to_string()].into(),
    };
    let readable = readable_among(engine, head, names).await?;
    let sender = Sender {
        token: engine.fingerprint(token.as_ref()).map(Fingerprint::short),
        ..peer.sender(&head.headers)
    };
    let outcome = match readable.services.is_empty() || readable.nodes.is_empty() {
        true => Err(Obstacle::NoDefinition.to_string()),
        false => restore::apply(engine, key, token, Some(sender)).await,
    };
    Ok(respond(
        StatusCode::OK,
        JSON,
        json!({ "failure": outcome.err() }).to_string(),
    ))
}

fn query_of<T: DeserializeOwned>(head: &Parts) -> Result<T, Refusal> {
    serde_urlencoded::from_str(head.uri.query().unwrap_or_default()).map_err(Refusal::BadQuery)
}

/// An agent shows its own services to a token that may read no node.
async fn readable_among(engine: &Engine, head: &Parts, names: Names) -> Result<Names, Refusal> {
    let consul = engine
        .cluster
        .agent
        .with_token(token_of(head))
        .within(TIMEOUT);
    let readable = async |resource: Resource, names: &BTreeSet<String>| {
        let questions: Vec<Question<'_>> = names
            .iter()
            .map(|name| (resource, &**name, Access::Read))
            .collect();
        let answers =
            consul
                .authorize(&questions)
                .await
                .map_err(|error| match error.is_denial() {
                    true => Refusal::Denied,
                    false => error.into(),
                })?;
        let allowed = names
            .iter()
            .zip(answers)
            .filter(|(_, is_allowed)| *is_allowed);
        Ok::<BTreeSet<String>, Refusal>(allowed.map(|(name, _)| name.clone()).collect())
    };
    let mut nodes = readable(Resource::Node, &names.nodes).await?;
    nodes.extend(
        names
            .nodes
            .get(engine.name_of(&NodeKey::ThisAgent).as_str())
            .cloned(),
    );
    Ok(Names {
        services: readable(Resource::Service, &names.services).await?,
        nodes,
    })
}
