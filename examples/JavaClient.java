// Run an op, register a graph and call it, with Java 17's default client: java examples/JavaClient.java
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

public class JavaClient {
    static final String SERVER = System.getenv().getOrDefault("OPSERVE_URL", "http://127.0.0.1:8000");
    static final String KEY = System.getenv().getOrDefault("OPSERVE_API_KEY", "");
    static final HttpClient HTTP = HttpClient.newHttpClient();

    static void call(String method, String path, String json) throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(SERVER + path))
                .header("Authorization", "Bearer " + KEY)
                .method(method, HttpRequest.BodyPublishers.ofString(json))
                .build();
        var response = HTTP.send(request, HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) throw new IOException(response.statusCode() + " " + response.body());
        System.out.println(response.body());
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        call("POST", "/v1/ops/softmax", """
                {"inputs": {"x": [1, 2, 3]}}""");

        call("PUT", "/v1/graphs/project", """
                {"graph": {
                  "inputs": {"x": {"dtype": "float32", "shape": ["batch", 3]}},
                  "constants": {"w": [[1, 0], [0, 1], [1, 1]]},
                  "nodes": [{"op": "matmul", "inputs": {"a": "x", "b": "w"}, "outputs": ["y"]}],
                  "outputs": ["y"]}}""");

        call("POST", "/v1/graphs/project/run", """
                {"inputs": {"x": [[1, 2, 3], [4, 5, 6]]}}""");
    }
}
