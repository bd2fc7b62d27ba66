//! The OpenAPI document, made from the list of routes and the API's types.

use axum::http::Method;
use quanty_api::{Change, Problem};
use schemars::{Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{Access, Route, changes::BundleRequest, holds::HoldRequest};

pub type Description = (Method, &'static str, fn(&mut SchemaGenerator) -> Schema);

fn document(routes: &[Route]) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut schemas = settings.into_generator();
    let (problem, change) = (schemas.subschema_for::<Problem>(), schemas.subschema_for::<Change>());
    let (hold, bundle) = (schemas.subschema_for::<HoldRequest>(), schemas.subschema_for::<BundleRequest>());
    let mut paths = json!({});
    for route in routes {
        let (method, summary, reply) = &route.description;
        let media = match route.path {
            "/healthz" | "/metrics" => "text/plain",
            "/v1/events" => "text/event-stream",
            _ => "application/json",
        };
        let reply = json!({ media: { "schema": reply(&mut schemas) } });
        let mut operation = json!({
            "summary": summary,
            "responses": {
                "200": { "description": "Done", "content": reply },
                "default": { "description": "Refused, or failed", "content": { "application/problem+json": { "schema": problem } } },
            },
        });
        let parameter = |name: &str, place: &str, kind: &str| json!({ "name": name, "in": place, "required": place == "path", "schema": { "type": kind } });
        let in_path = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let mut parameters: Vec<Value> = in_path.map(|name| parameter(name, "path", "string")).collect();
        let last = route.path.rsplit('/').next().unwrap_or_default();
        let starts = route.path.starts_with("/v1") && ["upgrade", "retry", "rollback"].contains(&last);
        let body = match (method.as_str(), route.path) {
            ("PUT", "/v1/holds/{name}") => Some(json!({ "application/json": { "schema": hold } })),
            (_, "/v1/bundles") => Some(json!({ "application/json": { "schema": bundle } })),
            ("PUT", _) | (_, "/v1/plan") => {
                Some(json!({ "application/json": { "schema": change }, "application/toml": { "schema": change } }))
            }
            _ => None,
        };
        if let Some(content) = body {
            operation["requestBody"] = json!({ "required": !route.path.contains("holds"), "content": content });
        } else if *method != Method::GET && !route.path.contains("holds") && last != "poll" {
            parameters.push(parameter("If-Match", "header", "string"));
        }
        match route.access {
            Access::Anyone => {}
            Access::Token | Access::YurtHub => operation["security"] = json!([{ "token": [] }]),
            Access::Root => operation["description"] = json!("Only on /run/quanty/api.sock."),
        }
        if starts || last == "poll" {
            operation["responses"]["202"] = json!({ "description": "Under way", "content": reply });
        }
        if starts || (*method == Method::GET && last == "{name}") {
            parameters.push(parameter("wait", "query", "boolean"));
        }
        if last == "changes" {
            parameters.push(parameter("recent", "query", "boolean"));
        } else if last == "plan" {
            parameters.push(parameter("show_secrets", "query", "boolean"));
        } else if last == "rollback" {
            parameters.push(parameter("accept_data_loss", "query", "boolean"));
            parameters.push(parameter("skip_damaged", "query", "boolean"));
        } else if starts {
            parameters.push(parameter("deadline", "query", "string"));
        }
        operation["parameters"] = json!(parameters);
        paths[route.path][method.as_str().to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "quanty", "version": crate::VERSION },
        "paths": paths,
        "components": { "schemas": schemas.definitions(), "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    })
}

#[test]
fn the_document_that_ships_is_what_the_code_says() {
    let current = format!("{:#}\n", document(&super::routes()));
    if std::env::var("QUANTY_UPDATE_OPENAPI").is_ok_and(|value| value == "1") {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json"), current).unwrap();
    } else {
        assert!(
            current == super::OPENAPI,
            "docs/openapi.json is out of date; run this test with QUANTY_UPDATE_OPENAPI=1"
        );
    }
}
