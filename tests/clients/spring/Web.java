import org.springframework.boot.SpringApplication;
import org.springframework.boot.SpringBootConfiguration;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;

/** Registers itself when it starts, and deregisters on SIGTERM. */
@SpringBootConfiguration
@EnableAutoConfiguration
public class Web {
    public static void main(String[] arguments) {
        SpringApplication.run(Web.class, arguments);
    }
}
