//! A load balancer: it follows `?passing` with a blocking query, and sends requests to the instances in turn.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use crate::support::*;

pub const SERVICE: &str = "web";
pub const REQUESTS_A_SECOND: u32 = 10;
const TIMEOUT: Duration = secs(1);

/// Gives the number of requests that failed.
pub fn start(consul: Api, lasts: Duration) -> JoinHandle<usize> {
    thread::spawn(move || {
        let (mut index, started) = ("0".to_owned(), Instant::now());
        let instances = Mutex::new(follow(&consul, &mut index));
        thread::scope(|scope| {
            scope.spawn(|| {
                while started.elapsed() < lasts {
                    let passing = follow(&consul, &mut index);
                    *instances.lock().unwrap() = passing;
                }
            });
            let send = |number: u32| {
                sleep((secs(number.into()) / REQUESTS_A_SECOND).saturating_sub(started.elapsed()));
                let instance = instances
                    .lock()
                    .unwrap()
                    .iter()
                    .cycle()
                    .nth(number as usize)
                    .copied();
                scope.spawn(move || {
                    instance.is_some_and(|it| is_answered_by_the_service(it).unwrap_or(false))
                })
            };
            let requests =
                Vec::from_iter((0..lasts.as_secs() as u32 * REQUESTS_A_SECOND).map(send));
            requests
                .into_iter()
                .map(|it| usize::from(!it.join().unwrap()))
                .sum()
        })
    })
}

fn follow(consul: &Api, index: &mut String) -> Vec<SocketAddr> {
    let reply = consul
        .get(&format!(
            "/v1/health/service/{SERVICE}?passing&wait=1s&index={index}"
        ))
        .ok();
    *index = reply.header("X-Consul-Index").unwrap().to_owned();
    let address = |entry: &Value| {
        let (host, port) = (
            entry["Service"]["Address"].as_str().unwrap(),
            &entry["Service"]["Port"],
        );
        format!("{host}:{port}").parse().unwrap()
    };
    reply
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(address)
        .collect()
}

fn is_answered_by_the_service(instance: SocketAddr) -> std::io::Result<bool> {
    let mut connection = TcpStream::connect_timeout(&instance, TIMEOUT)?;
    connection.set_read_timeout(Some(TIMEOUT))?;
    connection.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut reply = String::new();
    connection.read_to_string(&mut reply)?;
    Ok(reply.ends_with(SERVICE))
}
