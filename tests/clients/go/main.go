// Registers a service with a sidecar, or deregisters the sidecar, as CONSUL_HTTP_ADDR and CONSUL_HTTP_TOKEN say.
package main

import (
	"log"
	"os"

	"github.com/hashicorp/consul/api"
)

func main() {
	client, err := api.NewClient(api.DefaultConfig())
	if err != nil {
		log.Fatal(err)
	}
	action, id := os.Args[1], os.Args[2]
	if action == "register" {
		sidecar := &api.AgentServiceConnect{SidecarService: &api.AgentServiceRegistration{}}
		err = client.Agent().ServiceRegister(&api.AgentServiceRegistration{ID: id, Name: "web", Port: 80, Connect: sidecar})
	} else {
		err = client.Agent().ServiceDeregister(id)
	}
	if err != nil {
		log.Fatal(err)
	}
}
